"""Reading what other front ends write: their globals, and dialects that must be lowered first."""

import re

from xdsl.dialects import arith
from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.rewriter import Rewriter

from itc_mlir.ir.storage.verification import InvalidOpError

TOSA_PIPELINE = (
    "builtin.module(func.func(tosa-optional-decompositions,tosa-to-scf,tosa-to-linalg-named,"
    "tosa-to-linalg,tosa-to-arith{include-apply-rescale}),tosa-to-tensor,canonicalize)"
)
LOWERINGS = {
    "tosa": f"mlir-opt --pass-pipeline='{TOSA_PIPELINE}'",
    "stablehlo": "stablehlo-opt --stablehlo-legalize-to-linalg",
    "torch": "torch-mlir-opt --torch-backend-to-linalg-on-tensors-backend-pipeline",
}
"""For each dialect, the command that lowers it to linalg."""


def lowering_hint(message: str) -> str:
    """What to add to a parser's error about an op, a type or an attribute of such a dialect."""
    found = re.search(rf"\b({'|'.join(LOWERINGS)})\.\w", message)
    return f"; lower {found[1]} to linalg first, with: {LOWERINGS[found[1]]}" if found else ""


def inline_globals(module: ModuleOp) -> None:
    """ITC reads no op that stores to a global, so each load gives a constant."""
    held = {
        SymbolRefAttr(op.properties["sym_name"]): op  # pyright: ignore[reportArgumentType]
        for op in module.ops
        if op.name == "ml_program.global" and "sym_name" in op.properties
    }
    for op in [op for op in module.walk() if op.name.startswith("ml_program.global_load")]:
        source = next((held[name] for name in op.properties.values() if name in held), None)  # pyright: ignore[reportArgumentType]
        value = source and source.properties.get("value")
        if (getattr(value, "type", None),) != op.result_types:
            raise InvalidOpError(op, "it needs a global that has a value of its type")
        constant = arith.ConstantOp(value)  # pyright: ignore[reportArgumentType]
        constant.location = op.location
        Rewriter.replace_op(op, constant)
    for op in held.values():
        Rewriter.erase_op(op)
