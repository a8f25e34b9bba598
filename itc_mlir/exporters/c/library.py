"""Adds the weights and the C functions to a program's code, and writes it with its header."""

import hashlib
import os
import re
import shlex
import subprocess
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import accumulate
from pathlib import Path
from string import Template

import numpy as np

from itc_mlir.exporters.c.cpu_check import cpu_check
from itc_mlir.exporters.c.header import ERRORS, header
from itc_mlir.lowering.llvm.assembly import object_code
from itc_mlir.lowering.llvm.function import Function, Operand
from itc_mlir.lowering.llvm.sizes import I64, CheckedSizes, checks
from itc_mlir.runtime.memory import HUGE_PAGE, aligned
from itc_mlir.runtime.program import Program
from itc_mlir.runtime.state import Arrays, State
from itc_mlir.runtime.threads import MOST_THREADS
from itc_mlir.support.errors import FormatError, UnsupportedError
from itc_mlir.support.files import PathLike, has_suffix, replacing
from itc_mlir.support.targets import CACHE_LINE, Target, missing_features

SUFFIXES = (".o", ".so")
_HEADER_MARK = b"/* A model that ITC compiled for "

_MOST_WEIGHT_BYTES = 2_000_000_000
"""Code reaches the weights by 32-bit offsets."""


def write_library(
    program: Program, input_names: Sequence[str], path: PathLike, state: State | None = None
) -> None:
    """The file's stem names the header and the functions: `net.so` has `itc_net_run` in `net.h`."""
    path = Path(path)
    prefix = "itc_" + re.sub(r"[^a-zA-Z0-9]", "_", path.stem)
    _require_ours(path.with_suffix(".h"))
    held = len(state.initial) if state else 0
    code = _object_file(program, prefix, state.initial + state.current if state else [])
    with replacing(path.with_suffix(".h")) as new_header, replacing(path) as new_library:
        new_header.write_text(header(program, input_names, prefix, held), "ascii")
        if has_suffix(path, ".so"):
            _link(code, program.target, new_library)
        else:
            new_library.write_bytes(code)


def _require_ours(path: Path) -> None:
    """Refuse to overwrite a header that ITC did not write."""
    with suppress(OSError):
        if path.is_file() and _HEADER_MARK not in path.read_bytes():
            raise FormatError(
                f"cannot write {path}: it exists, and ITC did not write it\n"
                "hint: give the library another name, or move that file"
            )


def _object_file(program: Program, prefix: str, states: Arrays) -> bytearray:
    """LLVM would take long to parse the weights, so it leaves a marked gap for them.

    `states` has the tensors of the initial state, and then those of the state to start from.
    """
    constants = {
        f"state {n}": np.frombuffer(array.tobytes(), np.uint8) for n, array in enumerate(states)
    }
    state_sizes = [aligned(array.nbytes) for array in states[: len(states) // 2]]
    constants |= zip(program.digests, program.constants, strict=True)
    *starts, size = accumulate((aligned(c.nbytes) for c in constants.values()), initial=0)
    if size > _MOST_WEIGHT_BYTES:
        raise UnsupportedError(
            f"a C library holds up to {_MOST_WEIGHT_BYTES:,} bytes of weights, not {size:,}"
        )
    start_of = dict(zip(constants, starts, strict=True))
    marker = hashlib.sha512(b"".join(program.code)).digest()
    weights = (
        f"@weights = private constant <{{ [{CACHE_LINE} x i8], [{size} x i8] }}> "
        f"<{{ {_bytes_constant(marker)}, [{size} x i8] zeroinitializer }}>, align {CACHE_LINE}"
    )
    offsets = [*(CACHE_LINE + start_of[key] for key in program.digests), *program.arena_offsets]
    # The scheduler's functions become private, so that two models link into one program.
    model = zlib.decompress(program.llvm_ir).decode()
    model = re.sub(r"^define (\w+ @itc_team_)", r"define internal \1", model, flags=re.MULTILINE)
    parts = [model, weights, _functions(program, offsets, state_sizes), cpu_check(program.target)]
    if program.axes:
        function, declarations = _output_shapes(program, len(state_sizes))
        parts += [function, *sorted(line for line in declarations if line not in model)]
    text = "\n\n".join(parts).replace("@itc_", "@itc.").replace("@PREFIX", f"@{prefix}")
    code = bytearray(object_code(text, program.target))
    gap = code.index(marker) + CACHE_LINE
    for key, constant in constants.items():
        code[gap + start_of[key] : gap + start_of[key] + constant.nbytes] = constant.data
    return code


def _functions(program: Program, offsets: Sequence[int], state_sizes: Sequence[int]) -> str:
    tensors = [*program.inputs, *program.outputs]
    messages = [*ERRORS.values(), *program.failures, "unknown error code"]
    # An instance holds its state and then room for the next. They are the last inputs and outputs.
    *starts, _ = accumulate([*state_sizes, *state_sizes], initial=0)
    ends = len(program.inputs), len(tensors)
    own = dict(
        zip((n for end in ends for n in range(end - len(state_sizes), end)), starts, strict=True)
    )
    given = [n for n in range(len(tensors)) if n not in own]
    pointers, sizes = [f"ptr %tensor{n}" for n in range(len(tensors))], _size_parameters(program)
    store_arguments = [
        f"%tensor{n} = getelementptr i8, ptr %state, i64 {at}" for n, at in own.items()
    ]
    store_arguments += (
        f"%slot{n} = getelementptr %Model, ptr %model, i32 0, i32 3, i64 {n}\n"
        f"  store {argument}, ptr %slot{n}"
        for n, argument in enumerate([*pointers, *sizes])
    )
    needed = ["%model", *(f"%tensor{n}" for n in given if all(tensors[n].shape))]
    template = Template((files("itc_mlir.exporters.c") / "functions.ll").read_text("utf-8"))
    return template.substitute(
        {name: code for code, name in enumerate(ERRORS)},
        parameters="".join(
            f", {parameter}" for parameter in (*sizes, *(pointers[n] for n in given))
        ),
        state_bytes=sum(state_sizes),
        initial_state=CACHE_LINE,
        fit="call i32 @itc_team_fit(ptr %team, ptr %slots)" if sizes else "add i32 0, 0",
        store_arguments="\n  ".join(store_arguments),
        check_arguments="\n  ".join(
            f"%null{n} = icmp eq ptr {name}, null\n"
            f"  br i1 %null{n}, label %invalid, label %given{n}\ngiven{n}:"
            for n, name in enumerate(needed)
        ),
        first_found=len(tensors) + len(sizes),
        found_bytes=8 * len(program.axes.bounds),
        tensor_count=len(tensors) + len(sizes) + len(program.axes.bounds),
        constant_count=len(program.constants),
        offset_count=len(offsets),
        offsets=", ".join(f"i64 {offset}" for offset in offsets),
        slot_count=len(tensors) + len(sizes) + len(program.axes.bounds) + len(offsets),
        arena_bytes=aligned(program.arena_bytes),
        scratch_bytes=aligned(program.scratch_bytes),
        alignment=HUGE_PAGE if program.arena_bytes >= HUGE_PAGE // 2 else CACHE_LINE,
        default_threads=program.threads,
        most_threads=MOST_THREADS,
        most_tasks=program.most_tasks,
        last_error=len(ERRORS) - 1,
        last_message=len(messages) - 1,
        message_count=len(messages),
        message_table=", ".join(f"ptr @message{n}" for n in range(len(messages))),
        messages="\n".join(
            f"@message{n} = private constant {_bytes_constant(text.encode() + bytes(1))}"
            for n, text in enumerate(messages)
        ),
        baseline="+sse2" if program.target.architecture == "x86_64" else "+fp-armv8",
    )


def _size_parameters(program: Program) -> list[Operand]:
    return [Operand(I64, f"%size{n}") for n in range(len(program.axes.example))]


def _output_shapes(program: Program, held: int) -> tuple[str, set[str]]:
    """The function, and its declarations."""
    f, sizes = Function(program.target), _size_parameters(program)
    size = CheckedSizes(f, program.axes, sizes)
    outputs = program.outputs[: len(program.outputs) - held]
    shapes = [[size(program.axes.largest(dim)) for dim in spec.shape] for spec in outputs]
    verdict = size.verdict(len(program.failures) - len(checks(program.axes)) + 1)
    for n, shape in enumerate(shapes):
        f.add(f"%null{n} = icmp eq ptr %shape{n}, null")
        f.add(f"br i1 %null{n}, label %after{n}, label %write{n}")
        f.start_block(f"write{n}")
        for axis, extent in enumerate(shape):
            f.add(f"%at{n}.{axis} = getelementptr i64, ptr %shape{n}, i64 {axis}")
            f.add(f"store {extent}, ptr %at{n}.{axis}")
        f.add(f"br label %after{n}")
        f.start_block(f"after{n}")
    f.add(f"%code = call i32 @error_code({verdict})")
    parameters = ", ".join([*map(str, sizes), *(f"ptr %shape{n}" for n in range(len(shapes)))])
    head = f"define i32 @PREFIX_output_shapes({parameters}) #1 {{\nentry:"
    return "\n".join([head, *f.lines, "  ret i32 %code", "}"]), f.declarations


def _bytes_constant(data: bytes) -> str:
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    return f'[{len(data)} x i8] c"{escaped}"'


def _link(code: bytearray, target: Target, path: Path) -> None:
    crosses = target.architecture in missing_features(target)
    usual = f"{target.architecture}-linux-gnu-gcc" if crosses else "cc"
    compiler = shlex.split(os.environ.get("CC", "")) or [usual]
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        file.write(code)
        file.flush()
        command = [*compiler, "-shared", file.name, "-pthread", "-lm", "-o", path]
        try:
            linked = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise UnsupportedError(
                f"linking a shared library needs {compiler[0]}: {error.strerror}\n"
                "hint: set CC, or write a .o, which needs no other tool"
            ) from error
    if linked.returncode:
        raise FormatError(f"{compiler[0]} cannot link the library: {linked.stderr.strip()}")
