"""Runs functions in upstream's `mlir-runner`."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from shutil import which

import numpy as np

from itc_mlir.dialects.itc.constants import dense_literal
from itc_mlir.dialects.types import Array

MLIR_OPT, MLIR_RUNNER = "mlir-opt-22", "mlir-runner-22"
_LOWERING = (
    "convert-elementwise-to-linalg,"
    "one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops},"
    "convert-linalg-to-loops,expand-strided-metadata,lower-affine,arith-expand,"
    "convert-math-to-llvm,convert-scf-to-cf,convert-to-llvm,reconcile-unrealized-casts"
)
_SIGNATURE = re.compile(r"func\.func @(\w+)\((.*?)\) -> (.*?)\{")
_TENSOR = re.compile(r"tensor<((?:[\d?]+x)*)(\w+)>")
_PRINTED = re.compile(r"sizes = \[(.*?)\].*?data =(.*?)(?=Unranked|\Z)", re.DOTALL)


def run_upstream(text: str, inputs: Sequence[Sequence[Array]]) -> list[list[Array]]:
    """The results of each public function in the text, as `f64` or sign-extended to `i64`."""
    lines, kinds = list[str](), list[list[bool]]()
    for (name, takes, gives), arrays in zip(_SIGNATURE.findall(text), inputs, strict=True):
        results = _TENSOR.findall(gives)
        lines += _call(name, _TENSOR.findall(takes), results, arrays)
        kinds.append(["f" in element for _, element in results])
    declaration = "func.func private @printMemrefI64(tensor<*xi64>)"
    # A function that stands in a module is taken out of it.
    text = re.sub(r"(?m)^module \{$([\s\S]*)^\}", r"\1", text)
    program = "\n".join([text, declaration, "func.func @run_all() {", *lines, "return", "}"])
    libraries = (
        Path(str(which(MLIR_RUNNER))).resolve().parents[1].glob("lib/libmlir_*runner_utils.so*")
    )
    shared = ",".join(str(path) for path in libraries if "arm" not in path.name)
    lowered = _output([MLIR_OPT, f"--pass-pipeline=builtin.module({_LOWERING})"], program)
    command = [MLIR_RUNNER, "-e=run_all", "--entry-point-result=void", f"--shared-libs={shared}"]
    printed = (
        np.array(re.findall(r"-?\d+", data), np.int64).reshape(
            [*map(int, re.findall(r"\d+", sizes))]
        )
        for sizes, data in _PRINTED.findall(_output(command, lowered))
    )
    return [[next(printed).view("f8" if is_float else "i8") for is_float in row] for row in kinds]


def _call(
    name: str, takes: list[tuple[str, str]], gives: list[tuple[str, str]], arrays: Sequence[Array]
) -> list[str]:
    lines = list[str]()
    for n, ((axes, element), array) in enumerate(zip(takes, arrays, strict=True)):
        exact = f"tensor<{''.join(f'{extent}x' for extent in array.shape)}{element}>"
        bits = array.astype(f"f{array.itemsize}") if "f" in element else array
        lines.append(f"%{name}_c{n} = arith.constant dense<{dense_literal(bits)}> : {exact}")
        lines.append(
            f"%{name}_a{n} = tensor.cast %{name}_c{n} : {exact} to tensor<{axes}{element}>"
        )
    types = (
        ", ".join(f"tensor<{axes}{element}>" for axes, element in row) for row in (takes, gives)
    )
    arguments = ", ".join(f"%{name}_a{n}" for n in range(len(takes)))
    lines.append(
        f"%{name}:{len(gives)} = call @{name}({arguments}) : ({next(types)}) -> ({next(types)})"
    )
    for n, (axes, element) in enumerate(gives):
        value = f"%{name}#{n}"
        casts = [("extf", "f64"), ("bitcast", "i64")] if "f" in element else [("extsi", "i64")]
        for kind, wider in (cast for cast in casts if cast[1] != element):
            lines.append(
                f"%{name}_{kind}{n} = arith.{kind} {value} : tensor<{axes}{element}> to tensor<{axes}{wider}>"
            )
            value, element = f"%{name}_{kind}{n}", wider
        lines.append(f"%{name}_u{n} = tensor.cast {value} : tensor<{axes}i64> to tensor<*xi64>")
        lines.append(f"call @printMemrefI64(%{name}_u{n}) : (tensor<*xi64>) -> ()")
    return lines


def _output(command: list[str], text: str) -> str:
    run = subprocess.run(command, input=text, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"{command[0]} failed: {run.stderr[:2000]}")
    return run.stdout
