"""Leaves a batch's padding out of the layers, where the results do not depend on it."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from itc_mlir.transforms.driver import Declined, function_blocks, remark_on
from itc_mlir.transforms.packing.plan import padded_attention, plan_for
from itc_mlir.transforms.packing.rewrite import pack


@dataclass(frozen=True)
class PackTokens(ModulePass):
    """Run the layers of a padded batch on its real tokens alone, laid end to end.

    It applies where the batch and the length vary, the inputs are integers such as token ids, and
    the hidden states are read only through a mask or at the first positions. Each call keeps a
    sequence up to the last position that its masks let anything read, so any mask will do.
    """

    name = "pack-tokens"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in function_blocks(op):
            if attention := padded_attention(block):
                try:
                    pack(plan_for(block, attention))
                except Declined as reason:
                    remark_on(attention, str(reason))
