"""Common subexpression elimination."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass

from itc_mlir.dialects.itc import ItcOp, ParameterOp, Weight, WeightAttr
from itc_mlir.ir.storage import header
from itc_mlir.transforms.driver import erase_if_dead, function_blocks, remove_dead_ops

_ELIDED = WeightAttr(Weight(header.ELIDED))
"""Many different weights can have this name."""


@dataclass(frozen=True)
class Cse(ModulePass):
    """Keep one of each set of identical ops, and erase the ops that nothing reads."""

    name = "cse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        remove_dead_ops(op)
        for block in function_blocks(op):
            _merge_identical_ops(block)


def _merge_identical_ops(block: Block) -> None:
    names = Counter(op.weight.data.name for op in block.ops if isinstance(op, ParameterOp))
    first_of: dict[Hashable, Operation] = {}
    for op in block.ops:
        if not isinstance(op, ItcOp) or op.regions:
            continue
        # Hashing a weight's values is costly, and needless while its name is unique.
        is_namesake = isinstance(op, ParameterOp) and names[op.weight.data.name] > 1
        digest = op.weight.data.digest if is_namesake and isinstance(op, ParameterOp) else None
        if is_namesake and not digest and op.properties["weight"] == _ELIDED:
            continue
        settings = frozenset([*op.properties.items(), *op.attributes.items()])
        first = first_of.setdefault((op.name, digest, settings, *op.operands, *op.result_types), op)
        if first is not op:
            for duplicate, original in zip(op.results, first.results, strict=True):
                duplicate.replace_all_uses_with(original)
            erase_if_dead([op])
