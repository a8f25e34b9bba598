"""Rewrites per-channel linears for devices that support only per-tensor weight scales.

linear(x, dequantize(w, s), b)   becomes   linear(x, dequantize(w, max(s))) * (s / max(s)) + b
"""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import dtype_of, shape_of
from itc_mlir.transforms.driver import apply_rules
from itc_mlir.transforms.handover.form import separate_projection
from itc_mlir.transforms.values import made_by, parameter_name, uniform_value


@dataclass(frozen=True)
class SplitPerChannelLinear(ModulePass):
    """Replace a linear's per-channel weight scales with a per-tensor scale and a multiply.

    The integer weights do not change. A weight with groups or several zero points is left alone.
    """

    name = "split-per-channel-linear"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_rules(op, [separate_projection])
        apply_rules(op, [split_linear])


def split_linear(op: itc.LinearOp) -> SSAValue | None:
    weight = made_by(op.weight, itc.DequantizeOp)
    if weight is None or weight.group or (scale := itc.constant_value(weight.scale)) is None:
        return None
    zero_point = uniform_value(weight.zero_point)
    if scale.shape != (shape_of(op.weight)[0], 1) or scale.size == 1 or zero_point is None:
        return None
    shared = itc.DequantizeOp(
        weight.input,
        itc.ConstantOp(scale.max()).result,
        itc.ConstantOp(np.array(zero_point, dtype_of(weight.zero_point))).result,
    )
    name = (parameter_name(weight.input) or "weight").partition(":")[0] + "_multiplier"
    multiplier = itc.constant_op(scale[:, 0] / scale.max(), name).result
    result = itc.MulOp(itc.LinearOp(op.input, shared.result).result, multiplier).result
    return result if op.bias is None else itc.AddOp(result, op.bias).result
