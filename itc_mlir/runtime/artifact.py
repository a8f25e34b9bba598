"""The `.itc` file: for each target, named programs that share their constants."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any

import ml_dtypes
import msgspec
import numpy as np

from itc_mlir.runtime.container import Container, open_container, write_container
from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.mapping import MappedBlobs
from itc_mlir.runtime.memory import Bytes, PackedWeights
from itc_mlir.runtime.program import Program, Step, TensorSpec
from itc_mlir.runtime.threads import MOST_THREADS
from itc_mlir.support.errors import InputError, UnsupportedError
from itc_mlir.support.files import PathLike, has_suffix
from itc_mlir.support.limits import MOST_AXES, MOST_ELEMENTS
from itc_mlir.support.sizes import (
    Axes,
    is_fixed,
    parse_condition,
    parse_dim,
    print_condition,
    roots_of,
    symbols_in,
)
from itc_mlir.support.targets import Target, best_runnable, missing_features

_OTHER_FORMATS = (".onnx", ".mlir", ".pt2", ".o", ".so", ".a", ".h", ".dll", ".dylib")
_ELEMENTS = [*"?bBhHiIqQefd", ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.uint4]
_DTYPES = {np.dtype(element).name: np.dtype(element) for element in _ELEMENTS}
_Size = Annotated[int, msgspec.Meta(ge=0, le=MOST_ELEMENTS * 1024)]


class _Tensor(msgspec.Struct):
    shape: Annotated[tuple[_Size | str, ...], msgspec.Meta(max_length=MOST_AXES)]
    """An extent that varies is text."""
    dtype: str

    @staticmethod
    def of(spec: TensorSpec) -> "_Tensor":
        return _Tensor(tuple(n if is_fixed(n) else str(n) for n in spec.shape), spec.dtype.name)

    @property
    def spec(self) -> TensorSpec:
        shape = (parse_dim(n) if isinstance(n, str) else n for n in self.shape)
        return TensorSpec(tuple(shape), _DTYPES[self.dtype])

    def __post_init__(self) -> None:
        if self.dtype not in _DTYPES:
            raise ValueError(f"the dtype {self.dtype!r} is unknown")
        if prod(max(extent, 1) for extent in self.spec.shape if is_fixed(extent)) > MOST_ELEMENTS:
            raise ValueError(f"a tensor is past the limit of {MOST_ELEMENTS:,} elements")


class _Program(msgspec.Struct):
    """A `Program`, with the number of a blob for each of its byte strings."""

    code: tuple[int, ...] | int
    """Version 1 has one object file."""
    llvm_ir: int | None
    threads: Annotated[int, msgspec.Meta(ge=1, le=MOST_THREADS)]
    inputs: tuple[_Tensor, ...]
    outputs: tuple[_Tensor, ...]
    constants: tuple[int, ...]
    arena_offsets: tuple[_Size, ...]
    arena_bytes: _Size
    scratch_bytes: _Size
    failures: tuple[str, ...]
    steps: tuple[Step, ...]
    example: dict[str, _Size] = {}
    conditions: tuple[str, ...] = ()
    bounds: dict[str, str] = {}

    def __post_init__(self) -> None:
        dims = [dim for tensor in (*self.inputs, *self.outputs) for dim in tensor.spec.shape]
        given = roots_of([tensor.spec.shape for tensor in self.inputs]).keys()
        given |= {*self.axes.rooms}
        known = set(given)
        for name, bound in self.axes.bounds.items():
            known |= {name} if symbols_in(bound) <= known else set()
        needed = symbols_in(*dims, *self.axes.conditions) | self.bounds.keys()
        if not needed <= known or given != self.example.keys():
            raise ValueError("the inputs do not give every size")

    @property
    def axes(self) -> Axes:
        bounds = {name: parse_dim(text) for name, text in self.bounds.items()}
        return Axes(self.example, tuple(map(parse_condition, self.conditions)), bounds)

    @property
    def objects(self) -> tuple[int, ...]:
        return (self.code,) if isinstance(self.code, int) else self.code


class _Build(msgspec.Struct):
    target: Target
    programs: dict[str, _Program]


class _Header(msgspec.Struct):
    kind: str
    metadata: Any
    digests: tuple[str, ...]
    """Of the constants, which are the first blobs."""
    builds: Annotated[tuple[_Build, ...], msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class Artifact:
    kind: str
    """What `load` makes of the programs."""
    executables: Mapping[str, Executable]
    metadata: Any = None
    """Whatever msgspec can write as JSON. It is read back as dicts and lists."""


def write_artifact(
    path: PathLike, artifact: Artifact, with_llvm_ir: bool = False, durable: bool = True
) -> None:
    """Write each executable, for all the targets that it was compiled for."""
    if has_suffix(path, *_OTHER_FORMATS):
        raise InputError(
            f"{path} names another format than the .itc that would be written\n"
            "hint: itc.export writes ONNX, and itc.save writes MLIR"
        )
    for executable in artifact.executables.values():
        executable.require_intact_weights()
    named = [(name, p) for name, each in artifact.executables.items() for p in each.programs]
    constants = {
        digest: constant.data
        for _, program in named
        for digest, constant in zip(program.digests, program.constants, strict=True)
    }
    numbers = {digest: number for number, digest in enumerate(constants)}
    blobs, builds = list(constants.values()), dict[str, _Build]()

    def blob(data: bytes) -> int:
        blobs.append(memoryview(data))
        return len(blobs) - 1

    for name, program in named:
        build = builds.setdefault(program.target.name, _Build(program.target, {}))
        build.programs[name] = _Program(
            code=tuple(map(blob, program.code)),
            llvm_ir=blob(program.llvm_ir) if with_llvm_ir else None,
            threads=program.threads,
            inputs=tuple(map(_Tensor.of, program.inputs)),
            outputs=tuple(map(_Tensor.of, program.outputs)),
            constants=tuple(numbers[digest] for digest in program.digests),
            arena_offsets=program.arena_offsets,
            arena_bytes=program.arena_bytes,
            scratch_bytes=program.scratch_bytes,
            failures=program.failures,
            steps=program.steps,
            example=dict(program.axes.example),
            conditions=tuple(map(print_condition, program.axes.conditions)),
            bounds={name: str(bound) for name, bound in program.axes.bounds.items()},
        )
    header = _Header(artifact.kind, artifact.metadata, tuple(constants), tuple(builds.values()))
    write_container(path, msgspec.json.encode(header), blobs, durable)


def read_artifact(
    path: PathLike,
    threads: int | None = None,
    target: str | None = None,
    weights: PackedWeights | None = None,
    *,
    mapped: bool = False,
) -> Artifact:
    """Read the programs for `target`, by default the best that this CPU supports. No code runs.

    The constants are read into `weights`, unless they are `mapped` and the file allows that.
    """
    with open_container(path) as file:
        try:
            header = msgspec.json.decode(file.header, type=_Header)
        except (ValueError, RecursionError) as error:
            raise file.corrupt(f"its header is malformed: {error}") from error
        build = _chosen(header.builds, target, path)
        constants, mapping = _constants(file, build, header.digests, weights, mapped)
        programs = _read_programs(file, build, header.digests, constants)
    executables = {
        name: Executable(program, threads, mapping=mapping) for name, program in programs.items()
    }
    return Artifact(header.kind, executables, header.metadata)


def _chosen(builds: tuple[_Build, ...], name: str | None, path: PathLike) -> _Build:
    by_target = {build.target: build for build in builds}
    if name is not None:
        named = next((build for build in builds if build.target.name == name), None)
        if named is None:
            held = ", ".join(target.name for target in by_target)
            raise InputError(f"{path} has no code for {name!r}, only for {held}")
        return named
    if best := best_runnable(by_target):
        return by_target[best]
    lacks = (f"for {t.name} it lacks {', '.join(missing_features(t))}" for t in by_target)
    raise UnsupportedError(
        f"this CPU cannot run {path}: {'; '.join(lacks)}\nhint: compile it for another target too"
    )


def _constants(
    file: Container,
    build: _Build,
    digests: tuple[str, ...],
    weights: PackedWeights | None,
    mapped: bool,
) -> tuple[dict[str, Bytes], MappedBlobs | None]:
    """The build's constants by their digests, and the mapping that they lie in, if any."""
    used = [number for stored in build.programs.values() for number in stored.constants]
    if not all(0 <= number < len(digests) for number in used):
        raise file.corrupt("a program uses a constant that is not there")
    numbers = {digests[number]: number for number in used}
    if mapped and (mapping := MappedBlobs.if_worthwhile(file, list(numbers.values()))):
        return dict(zip(numbers, mapping.arrays, strict=True)), mapping
    sizes = {digest: file.blob(number).size for digest, number in numbers.items()}
    weights = weights or PackedWeights()
    return weights.fill(sizes, lambda digest, room: file.read_into(numbers[digest], room)), None


def _read_programs(
    file: Container, build: _Build, digests: tuple[str, ...], placed: dict[str, Bytes]
) -> dict[str, Program]:
    return {
        name: Program(
            code=tuple(map(file.read, stored.objects)),
            llvm_ir=b"" if stored.llvm_ir is None else file.read(stored.llvm_ir),
            target=build.target,
            threads=stored.threads,
            inputs=tuple(tensor.spec for tensor in stored.inputs),
            outputs=tuple(tensor.spec for tensor in stored.outputs),
            constants=tuple(placed[digests[number]] for number in stored.constants),
            digests=tuple(digests[number] for number in stored.constants),
            arena_offsets=stored.arena_offsets,
            arena_bytes=stored.arena_bytes,
            scratch_bytes=stored.scratch_bytes,
            failures=stored.failures,
            steps=stored.steps,
            axes=stored.axes,
        )
        for name, stored in build.programs.items()
    }
