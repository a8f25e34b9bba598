"""A model's C header."""

import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from math import prod
from string import Template

from itc_mlir.lowering.llvm.sizes import checks
from itc_mlir.runtime.program import Program
from itc_mlir.support.sizes import depends_on_data, is_fixed, print_condition

ERRORS = {
    "OK": "no error",
    "INVALID_ARGUMENT": "a pointer is null, or the number of threads is out of range",
    "UNSUPPORTED_CPU": "this CPU lacks instructions that the model was compiled for",
    "OUT_OF_MEMORY": "out of memory",
    "BUSY": "the model is already running in another thread",
}
"""Numbered from 0. The model's own run-time checks follow."""

_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "bool": "uint8_t",
    "int4": "int8_t",
    "uint4": "uint8_t",
}


def header(program: Program, input_names: Sequence[str], prefix: str, held: int) -> str:
    """Return the header's text. The last `held` inputs and outputs are hidden state."""
    inputs, outputs = (specs[: len(specs) - held] for specs in (program.inputs, program.outputs))
    program = replace(program, inputs=inputs, outputs=outputs)
    sizes, parameters = list[str](), list[str]()
    for role, specs in (("input", program.inputs), ("output", program.outputs)):
        for number, spec in enumerate(specs):
            given = input_names[number] if role == "input" and number < len(input_names) else ""
            note = " ".join([*re.findall(r"[a-zA-Z0-9_]+", given), str(spec)])
            macro = f"{prefix}_{role}_{number}_elements".upper()
            most = prod(map(program.axes.largest, spec.shape))
            define = f"#define {macro} {most} /* {note} */"
            sizes.append(define if is_fixed(most) else f"/* {role}_{number}: {note} */")
            type_ = _C_TYPES.get(spec.dtype.name, f"{spec.dtype.name}_t")
            parameters.append(f", {'const ' * (role == 'input')}{type_} *{role}_{number}")
    shows_sizes = program.axes.rooms or any(depends_on_data(*x.shape) for x in program.outputs)
    codes = (f"ITC_{name} = {code}, /* {ERRORS[name]} */" for code, name in enumerate(ERRORS))
    return Template((files("itc_mlir.exporters.c") / "model.h").read_text("utf-8")).substitute(
        prefix=prefix,
        target=program.target.name,
        threads=program.threads,
        codes="\n    ".join(codes),
        first_check=len(ERRORS),
        sizes="\n".join(sizes),
        parameters="".join([*(f", {size}" for size in _sizes(program)), *parameters]),
        shapes=(_shapes_function(program, prefix) if program.axes else "")
        + (_found_sizes_function(program, prefix) if shows_sizes else ""),
    )


def _sizes(program: Program) -> list[str]:
    return [f"int64_t size_{name}" for name in program.axes.example]


def _shapes_function(program: Program, prefix: str) -> str:
    shapes = (f"int64_t *shape_{number}" for number in range(len(program.outputs)))
    conditions = "".join(f"\n   {print_condition(margin)}" for margin in checks(program.axes))
    return (
        "\n/* Writes the extents of each output, or nothing where it gets NULL. Like the function\n"
        f"   above, it fails with ITC_CHECK_FAILED or more unless these hold:{conditions} */\n"
        f"int {prefix}_output_shapes({', '.join([*_sizes(program), *shapes])});\n"
    )


def _found_sizes_function(program: Program, prefix: str) -> str:
    names = list(program.axes.bounds)
    return (
        "\n/* An output whose shape depends on the data needs room for its largest, and lies\n"
        f"   densely at the start of that. After a run, this writes {', '.join(names)}. */\n"
        + "/* A run fails if a size passes its room. Read the size, and run with more. */\n"
        * bool(program.axes.rooms)
        + f"void {prefix}_found_sizes(const {prefix}_model *model, int64_t sizes[{len(names)}]);\n"
    )
