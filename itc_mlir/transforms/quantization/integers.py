"""Rewrites float layers between dequantize ops as layers that multiply integers."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd, prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc, types
from itc_mlir.dialects.origin import origins
from itc_mlir.dialects.types import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    U8,
    U16,
    Array,
    dtype_of,
    integer_range,
    shape_of,
)
from itc_mlir.support.remarking import remarks
from itc_mlir.transforms.channel_affine import channel_axis
from itc_mlir.transforms.driver import Declined, apply_rules
from itc_mlir.transforms.quantization.folding import FoldRequantization
from itc_mlir.transforms.quantization.non_finite import PropagateNan
from itc_mlir.transforms.quantization.windows import fold_positions, product_of_windows
from itc_mlir.transforms.running import run_pass
from itc_mlir.transforms.simplify import Simplify
from itc_mlir.transforms.values import (
    derived,
    made_by,
    parameter_name,
    uniform_value,
    with_operands,
    with_rank,
)

_LONGEST_32_BIT_SUM = 2**31 // (255 * 128)


@dataclass(frozen=True)
class ConvertToIntegers(ModulePass):
    """Turn each convolution and linear of dequantized operands into an integer one.

    Its scales and bias follow it as float ops. Where scales vary along the sum, the layer becomes
    an `itc.grouped_linear`, over its windows if it is a convolution. A layer that fits no integer
    op is left as it is.
    """

    name = "convert-to-integers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_rules(op, [layer_to_integers, fold_positions])


@dataclass(frozen=True)
class LowerQuantization(ModulePass):
    """`propagate-nan`, `convert-to-integers`, then `fold-requantization`.

    It does nothing unless a layer has dequantized weights.
    """

    name = "lower-quantization"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(
            isinstance(inner, itc.WeightedOp) and _has_integer_weight(inner) for inner in op.walk()
        ):
            run_pass(op, PropagateNan())
            run_pass(op, ConvertToIntegers())
            run_pass(op, FoldRequantization())


def float_layers(module: ModuleOp) -> list[str]:
    """Each convolution and linear that compiling would leave in float, with the reason."""
    module = module.clone()
    with remarks() as said:
        Simplify().apply(Context(), module)
        ConvertToIntegers().apply(Context(), module)
    marker = "stays in float: "
    reasons = {
        one.module: one.message.removeprefix(marker) for one in said if marker in one.message
    }
    layers = (op for op in module.walk() if isinstance(op, itc.WeightedOp))
    names = (
        origin.module for op in layers if dtype_of(op.input) in FLOATS for origin in origins(op)[:1]
    )
    return [f"{name} ({reasons.get(name, 'it is not quantized')})" for name in names]


def layer_to_integers(op: itc.WeightedOp) -> SSAValue | None:
    if not any(made_by(value, itc.DequantizeOp) for value in (op.input, op.weight)):
        return None
    input, weight = (made_by(value, itc.DequantizeOp) for value in (op.input, op.weight))
    if input is None or weight is None:
        reason = f"its {'weight' if input else 'input'} is not quantized"
    elif uniform_value(input.zero_point) is None:
        reason = "its input has no single, constant zero point"
    elif op.bias is not None and itc.constant_value(op.bias) is None:
        reason = "its bias is not known at compile time"
    elif (reason := _why_not_per_channel(op, input, weight)) is None:
        return _per_channel_layer(op, input, weight)
    elif isinstance(op, itc.LinearOp) and (grouped := _grouped_linear(op, input, weight)):
        return grouped
    elif isinstance(op, itc.ConvOp) and _has_scales_by_pixel(op, input, weight):
        values, zero_point = _as_bytes(input)
        product = product_of_windows(op, values, zero_point, input.scale, weight)
        return _with_bias(product, op)
    raise Declined(f"stays in float: {reason}")


def _has_integer_weight(op: itc.WeightedOp) -> bool:
    return made_by(op.weight, itc.DequantizeOp) is not None


def _why_not_per_channel(
    op: itc.WeightedOp, input: itc.DequantizeOp, weight: itc.DequantizeOp
) -> str | None:
    summed = slice(-1, None)
    if isinstance(op, itc.ConvOp):
        summed = slice(1, 2 if op.is_pointwise else None)
    if (scale := itc.constant_value(weight.scale)) is None:
        return "the scale of its weight is not known at compile time"
    if weight.group or prod(with_rank(scale.shape, len(shape_of(op.weight)))[1:]) > 1:
        return "the scale of its weight varies along the sum"
    if input.group or {*with_rank(shape_of(input.scale), len(shape_of(op.input)))[summed]} != {1}:
        return "the scale of its input varies along the sum"
    if _is_symmetric(weight):
        return None
    zero_point = itc.constant_value(weight.zero_point)
    if zero_point is None or itc.constant_value(weight.input) is None:
        return "its weight is not symmetric, and is not known at compile time"
    if prod(with_rank(zero_point.shape, len(shape_of(op.weight)))[1:]) > 1:
        return "the zero point of its weight varies along the sum"
    if zero_point.dtype.itemsize > 1:
        return "its weight has more than 8 bits"
    if isinstance(op, itc.LinearOp) and zero_point.dtype in (types.I4, types.U4):
        return "its 4-bit weight is not symmetric, and fits no group"
    return None


def _is_symmetric(weight: itc.DequantizeOp) -> bool:
    return dtype_of(weight.input) in (types.I4, types.I8) and uniform_value(weight.zero_point) == 0


def integer_sums(
    product: Callable[[Array], SSAValue], weight: Array, zero_point: Array, groups: int, rank: int
) -> SSAValue:
    """The sums for `weight - zero_point`, by a `product` that takes only symmetric int8 weights.

    What int8 cannot hold of a channel's zero point is multiplied by the sum of the inputs alone.
    `rank` counts the axes of the sums from the channel axis on.
    """
    rows, zero = weight.reshape(len(weight), -1).astype(I16), zero_point.astype(I16).reshape(-1)
    shift = zero.clip(rows.max(1, initial=-128) - 127, rows.min(1, initial=255) + 128)
    sums = product((rows - shift[:, None]).astype(I8).reshape(weight.shape))
    if not (rest := (zero - shift).astype(dtype_of(sums))).any():
        return sums
    inputs = product(np.ones_like(weight[:1] if groups == 1 else weight, I8))
    factors = itc.constant_op(rest.reshape(-1, *[1] * (rank - 1)), "zero_point").result
    return itc.SubOp(sums, itc.MulOp(inputs, factors).result).result


def _per_channel_layer(
    op: itc.WeightedOp, input: itc.DequantizeOp, weight: itc.DequantizeOp
) -> SSAValue:
    rank, scale = len(shape_of(op.input)), np.asarray(itc.constant_value(weight.scale))
    is_symmetric, name = _is_symmetric(weight), parameter_name(weight.input) or "weight"
    is_long = prod(shape_of(op.weight)[1:]) * (1 if is_symmetric else 2) > _LONGEST_32_BIT_SUM
    values, zero_point = _unsigned(input, wide=is_long)

    def product(integers: SSAValue) -> SSAValue:
        sums = with_operands(op, [values, integers])
        sums.owner.properties["zero_point"] = IntegerAttr(zero_point, i64)  # pyright: ignore[reportAttributeAccessIssue]
        return sums

    if is_symmetric:
        sums = product(weight.input)
    else:
        sums = integer_sums(
            lambda array: product(derived(array, weight.input, "centred")),
            np.asarray(itc.constant_value(weight.input)),
            np.asarray(itc.constant_value(weight.zero_point)),
            op.groups.value.data if isinstance(op, itc.ConvOp) else 1,
            rank - channel_axis(op),
        )
    per_channel = (-1, *[1] * (rank - 1 - channel_axis(op)))
    result, scale = itc.CastOp(sums, F32).result, scale.reshape(per_channel)
    if (input_scale := itc.constant_value(input.scale)) is None or input_scale.size > 1:
        result = itc.MulOp(result, input.scale).result
    else:
        scale = scale * input_scale.reshape(())
    multiplier = itc.constant_op(scale, f"{name}:multiplier").result
    return _with_bias(itc.MulOp(result, multiplier).result, op)


def _grouped_linear(
    op: itc.LinearOp, input: itc.DequantizeOp, weight: itc.DequantizeOp
) -> SSAValue | None:
    operands = input, weight
    spans = {span for side in operands if (span := _span(side)) != shape_of(op.weight)[1]}
    group = spans.pop() if spans else gcd(shape_of(op.weight)[1], 256)
    if spans or group % 8 or shape_of(op.weight)[1] % group:
        return None
    if max(dtype_of(side.input).itemsize for side in operands) > 1:
        return None
    values, zero_point = _as_bytes(input)
    product = itc.GroupedLinearOp(
        values, input.scale, weight.input, weight.scale, weight.zero_point, group, zero_point
    )
    product.location = op.location
    return _with_bias(product.result, op)


def _has_scales_by_pixel(op: itc.ConvOp, input: itc.DequantizeOp, weight: itc.DequantizeOp) -> bool:
    """Whether only the input's scales vary along the sum, by the pixel and by whole groups."""
    shape, scales = shape_of(op.input), shape_of(input.scale)
    size = input.group.value.data if input.group and input.axis == IntegerAttr(1, i64) else 0
    groups = 1 if input.group is None else size % 8 == 0 and size and shape[1] / size
    constants = [itc.constant_value(operand) for operand in weight.operands]
    return (
        scales == (shape[0], groups, *shape[2:])
        and op.groups.value.data == 1
        and dtype_of(input.input).itemsize == 1
        and all(constant is not None for constant in constants)
        and _is_symmetric(weight)
        and prod(with_rank(shape_of(weight.scale), len(shape))[1:]) == 1
        and weight.group is None
    )


def _as_bytes(op: itc.DequantizeOp) -> tuple[SSAValue, int]:
    """Integers of up to 8 bits as whole bytes, and their zero point."""
    if dtype_of(op.input) in (types.I4, types.U4):
        return _unsigned(op, wide=False)
    return op.input, int(uniform_value(op.zero_point) or 0)


def _span(op: itc.DequantizeOp) -> int:
    """How many neighbours along the last axis share a scale and a zero point."""
    shape = shape_of(op.input)
    if op.group is not None and op.axis is not None:
        return op.group.value.data if op.axis.value.data == len(shape) - 1 else 1
    varies = any(prod(shape_of(entries)[-1:]) > 1 for entries in (op.scale, op.zero_point))
    return 1 if varies else shape[-1]


def _unsigned(op: itc.DequantizeOp, wide: bool) -> tuple[SSAValue, int]:
    """The integers as `ui8` or `ui16`, and their zero point. `ui16` gets 64-bit sums."""
    values, dtype = op.input, dtype_of(op.input)
    lowest, target = integer_range(dtype)[0], U16 if wide or dtype.itemsize > 1 else U8
    if lowest:
        offset = itc.ConstantOp(np.array(-lowest, I32)).result
        values = itc.AddOp(itc.CastOp(values, I32).result, offset).result
    if dtype != target:
        values = itc.CastOp(values, target).result
    return values, int(uniform_value(op.zero_point) or 0) - lowest


def _with_bias(value: SSAValue, op: itc.WeightedOp) -> SSAValue:
    if (bias := itc.constant_value(op.bias)) is None:
        return value
    shaped = bias.reshape(-1, *[1] * (len(shape_of(value)) - 1 - channel_axis(op)))
    return itc.AddOp(value, derived(shaped, op.bias, "reshape")).result
