"""Brings ops into the forms that later passes and the kernels expect."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from itc_mlir.transforms.canonicalize import arithmetic, broadcasts, layers, masks, movement
from itc_mlir.transforms.driver import Rule, apply_rules

RULES: list[Rule] = [
    *movement.RULES,
    *broadcasts.RULES,
    *arithmetic.RULES,
    *layers.RULES,
    *masks.RULES,
]


@dataclass(frozen=True)
class Canonicalize(ModulePass):
    """Remove ops that do nothing, merge chains of views, and delay broadcasts.

    Also moves padding, scales and biases into convolutions and linears, and rewrites adaptive
    pooling, 3-D convolution and products with a constant matrix as ops that have kernels.
    """

    name = "canonicalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_rules(op, RULES)
