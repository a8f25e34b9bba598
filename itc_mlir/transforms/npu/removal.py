"""From a quantized module back to a float one."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass


@dataclass(frozen=True)
class RemoveQuantization(ModulePass):
    """Drop every quantize and dequantize op, static or dynamic.

    Weights keep their rounded values, as floats. This is the graph that the "aimet" export writes.
    """

    name = "remove-quantization"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        # This is slow to import, and itc-opt imports every pass.
        from itc_mlir.transforms.handover.stripping import remove_quantization

        remove_quantization(op)
