"""From a quantized module back to a float one."""

from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import describe
from itc_mlir.errors import UnsupportedError
from itc_mlir.transforms.encodings import stripping
from itc_mlir.transforms.encodings.form import mark_simplified
from itc_mlir.transforms.values import made_by, readers


@dataclass(frozen=True)
class RemoveQuantization(ModulePass):
    """Drop every quantize and dequantize op, static or dynamic.

    Weights keep their rounded values, as floats. This is the graph that the "aimet" export writes.
    """

    name = "remove-quantization"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for inner in op.walk():
            stripping.require_float_layer(inner)
        scaled = [one for one in op.walk() if isinstance(one, itc.ScaledOp | itc.DynamicQuantizeOp)]
        if stuck := next((one for one in scaled if not _is_removable(one)), None):
            raise UnsupportedError(
                f"{describe(stuck)} cannot be removed: it is fused, or its integers are an input "
                "or are read as such"
            )
        weights = dict[Operation | None, dict[Hashable, SSAValue]]()
        for one in scaled:
            if (function := one.parent_op()) is None:
                continue
            mark_simplified(function)
            if isinstance(one, itc.DequantizeOp):
                stripping.restore_weight(one, weights.setdefault(function, {}))
            else:
                stripping.bypass(one)


def _is_removable(op: itc.ScaledOp | itc.DynamicQuantizeOp) -> bool:
    if isinstance(op.parent_op(), itc.FusedOp):
        return False
    if isinstance(op, itc.DynamicQuantizeOp):
        users = [user for result in op.results for user in readers(result)]
        return all(
            isinstance(user, itc.DequantizeOp) and [*user.operands[:2]] == [*op.results]
            for user in users
        )
    if isinstance(op, itc.QuantizeOp):
        return stripping.is_round_trip(op)
    is_weight = all(itc.constant_value(operand) is not None for operand in op.operands)
    return is_weight or any(
        made_by(op.input, kind) for kind in (itc.QuantizeOp, itc.DynamicQuantizeOp)
    )
