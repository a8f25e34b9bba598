"""The MLIR examples of the reference pages. Each is parsed, and a pass's output is computed."""

import io
import re
import textwrap
import warnings
from functools import cache
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp, UnknownLoc
from xdsl.ir import Operation

from itc_mlir import run_pipeline
from itc_mlir.dialects import itc
from itc_mlir.ir.storage import parse, print_module
from itc_mlir.ir.storage.reading import read_text

_LIT_TESTS = Path(__file__).parents[1] / "test" / "filecheck"
_FUSED = """func.func @example(%x: tensor<2x8xf32>, %w: tensor<4x8xf32>) {
  %y = itc.fused {
    %sums = itc.linear %x, %w : (tensor<2x8xf32>, tensor<4x8xf32>) -> tensor<2x4xf32>
    %active = itc.relu %sums : tensor<2x4xf32>
    itc.yield %active : tensor<2x4xf32>
  } : tensor<2x4xf32>
  func.return
}"""
_EXTENT = """func.func @example(%x: tensor<?xf32, #itc.dims<[tokens]>>) {
  %y = itc.extent [2 * tokens]
  func.return
}"""


def op_example(kind: type[Operation]) -> str:
    """A function that holds the op."""
    whole = {"itc.fused": _FUSED, "itc.yield": _FUSED, "itc.extent": _EXTENT}
    return whole.get(kind.name) or _in_a_function(kind, _line_of(kind))


def pass_example(name: str) -> tuple[str, str] | None:
    """The first function of the pass's lit test that it changes, before and after."""
    examples = list[tuple[str, str]]()
    for path in sorted(_LIT_TESTS.rglob("*.mlir")):
        text = read_text(path)
        found = re.search(
            rf"^// RUN: itc-opt %s (?:--split-input-file )?--{name}(?:=(\S+))? \|",
            text,
            re.MULTILINE,
        )
        if not found or path.parent.name in ("cli", "kernels"):
            continue
        functions = [op for part in text.split("// -----") for op in parse(part).ops]
        callees = [op for op in functions if op.properties.get("sym_visibility")]
        for function in (op for op in functions if op not in callees):
            module = ModuleOp([op.clone() for op in (*callees, function)])
            before = _printed(module)
            with warnings.catch_warnings(action="ignore"):
                run_pipeline(module, f"{name}{{{found[1] or ''}}}")
            if (after := _printed(module)) != before:
                examples.append((before, after))
                break
    return min(examples, key=lambda example: len(example[0]), default=None)


def _printed(module: ModuleOp) -> str:
    for op in module.walk():
        op.location = UnknownLoc()
    print_module(module, text := io.StringIO())
    return textwrap.dedent("\n".join(text.getvalue().splitlines()[1:-1]))


@cache
def _listed() -> dict[str, str]:
    lines = Path(__file__).with_name("op_examples.txt").read_text("utf-8").splitlines()
    return {line.split()[0]: line for line in lines}


def _line_of(kind: type[Operation]) -> str:
    if kind.name in _listed():
        return _listed()[kind.name]
    assert issubclass(kind, itc.UnaryOp | itc.BinaryOp), f"{kind.name} needs an example"
    element = "f32" if "float32" in kind.DTYPES else "i1"
    matrix, row = f"tensor<2x4x{element}>", f"tensor<4x{element}>"
    if issubclass(kind, itc.UnaryOp):
        return f"{kind.name} %x : {matrix}"
    return f"{kind.name} %a, %b : ({matrix}, {row}) -> {matrix}"


def _in_a_function(kind: type[Operation], line: str) -> str:
    operands = zip(re.findall(r"%\w+", line), re.findall(r"tensor<.*?>", line), strict=False)
    arguments = ", ".join(f"{name}: {type_}" for name, type_ in operands)
    results = ["", "%result = ", "%first, %second = "][len(kind.get_irdl_definition().results)]  # pyright: ignore[reportAttributeAccessIssue]
    return f"func.func @example({arguments}) {{\n  {results}{line}\n  func.return\n}}"
