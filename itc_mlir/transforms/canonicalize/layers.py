"""Rules for convolutions, linears and pools."""

from math import prod

import numpy as np
from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.itc.elementwise import REALS
from itc_mlir.dialects.strided import ViewOp
from itc_mlir.dialects.types import F64, Array, Shape, dtype_of, shape_of
from itc_mlir.support.sizes import may_be_empty
from itc_mlir.transforms.channel_affine import channel_axis, fold_affine, foldable_producer
from itc_mlir.transforms.driver import Rule
from itc_mlir.transforms.values import (
    either_order,
    made_by,
    reshaped,
    size_of,
    uniform_value,
    with_operands,
    with_rank,
)


def absorb_zero_padding(op: itc.ConvOp) -> SSAValue | None:
    pad = made_by(op.input, itc.PadOp)
    if pad is None or any(pad.before[:2] + pad.after[:2]) or not size_of(pad.input):
        return None
    if may_be_empty(*shape_of(pad.input)[2:]):  # A window cannot move along an empty axis.
        return None
    if uniform_value(pad.fill) != op.zero_point.value.data:
        return None
    window = op.window
    padding = np.add(pad.before[2:] + pad.after[2:], window.pad_before + window.pad_after)
    return _conv_like(op, pad.input, op.weight, tuple(padding.tolist()))


def conv_3d_to_2d(op: itc.ConvOp) -> SSAValue | None:
    """Join the window's depth with each group's channels, and the result's depth with the batch."""
    if len(shape_of(op.input)) != 5 or not size_of(op.input):
        return None
    batch, filters, depth, *space = shape_of(op.result)
    _, group_channels, taps, *window_size = shape_of(op.weight)
    weight = itc.TransposeOp(op.weight, (0, 2, 1, 3, 4)).result
    weight = reshaped(weight, (filters, taps * group_channels, *window_size))
    padding = op.window.pad_before[1:] + op.window.pad_after[1:]
    flat = _conv_like(op, _depth_taps_as_channels(op), weight, padding)
    return itc.TransposeOp(reshaped(flat, (batch, depth, filters, *space)), (0, 2, 1, 3, 4)).result


def _depth_taps_as_channels(op: itc.ConvOp) -> SSAValue:
    window, groups, depth = op.window, op.groups.value.data, shape_of(op.result)[2]
    batch, channels, _, *space = shape_of(op.input)
    fill = itc.ConstantOp(np.array(op.zero_point.value.data, dtype_of(op.input))).result
    before, after = ((0, 0, pads[0], 0, 0) for pads in (window.pad_before, window.pad_after))
    padded = itc.PadOp(op.input, fill, before, after).result
    by_depth = itc.TransposeOp(padded, (0, 2, 1, 3, 4)).result
    shape, step = (batch, depth, channels, *space), (1, window.stride[0], 1, 1, 1)
    taps = [
        itc.SliceOp(by_depth, (0, tap * window.dilation[0], 0, 0, 0), shape, step).result
        for tap in range(window.size[0])
    ]
    grouped = [reshaped(tap, (batch, depth, groups, channels // groups, *space)) for tap in taps]
    return reshaped(itc.ConcatOp(grouped, 3).result, (batch * depth, len(taps) * channels, *space))


def _conv_like(op: itc.ConvOp, input: SSAValue, weight: SSAValue, padding: Shape) -> SSAValue:
    rank = len(padding) // 2
    return itc.ConvOp(
        input,
        weight,
        op.bias,
        stride=op.window.stride[-rank:],
        padding=padding,
        dilation=op.window.dilation[-rank:],
        groups=op.groups.value.data,
        zero_point=op.zero_point.value.data,
    ).result


def simplify_adaptive_pool(op: itc.AdaptiveAvgPoolOp) -> SSAValue | None:
    before, after = shape_of(op.input)[2:], shape_of(op.result)[2:]
    if before == after:
        return op.input
    if prod(after) == 1:
        return itc.ReduceOp("mean", op.input, range(2, 2 + len(after))).result
    if 0 in after or any(np.mod(before, after)):
        return None
    size, rank = tuple(np.floor_divide(before, after).tolist()), len(after)
    window = itc.Window(size, size, (1,) * rank, (0,) * rank, (0,) * rank)
    return itc.AvgPoolOp(op.input, window).result


def matmul_to_linear(op: itc.MatmulOp) -> SSAValue | None:
    """A constant matrix is a weight, which the kernel packs ahead of time."""
    *batch, depth, columns = shape_of(op.rhs)
    source = op.rhs
    while isinstance(source.owner, ViewOp) and not isinstance(source.owner, itc.BroadcastOp):
        source = source.owner.input
    if prod(batch) != 1 or dtype_of(op.rhs) not in REALS or itc.constant_value(source) is None:
        return None
    weight = itc.TransposeOp(reshaped(op.rhs, (depth, columns)), (1, 0)).result
    return reshaped(itc.LinearOp(op.lhs, weight).result, shape_of(op.result))


def drop_reshapes_around_linear(op: itc.ReshapeOp) -> SSAValue | None:
    """A linear takes any leading axes, and the reshape after it would block its epilogue."""
    linear, shape = made_by(op.input, itc.LinearOp), shape_of(op.result)
    if linear is None or not op.input.has_one_use() or shape[-1:] != shape_of(op.input)[-1:]:
        return None
    if (inner := made_by(linear.input, itc.ReshapeOp)) is None or 0 in shape:
        return None
    rows = reshaped(inner.input, (*shape[:-1], shape_of(linear.input)[-1]))
    return with_operands(linear, [rows, *linear.operands[1:]])


def absorb_channel_constant(op: itc.AddOp | itc.SubOp | itc.MulOp | itc.DivOp) -> SSAValue | None:
    """Fold a constant with one value per output channel into the weight or the bias."""
    for value, other in either_order(op)[: 2 if isinstance(op, itc.AddOp | itc.MulOp) else 1]:
        producer = foldable_producer(value)
        if producer is None or (numbers := _per_channel(other, producer)) is None:
            continue
        if isinstance(op, itc.AddOp | itc.SubOp):
            return fold_affine(producer, None, numbers if isinstance(op, itc.AddOp) else -numbers)
        # A copy of a shared weight costs more than a product in the epilogue.
        if producer.weight.has_one_use() and numbers.all():
            scale = numbers if isinstance(op, itc.MulOp) else 1 / numbers
            return fold_affine(producer, scale, None)
    return None


def _per_channel(value: SSAValue, producer: itc.WeightedOp) -> Array | None:
    array, shape = itc.constant_value(value), shape_of(producer.result)
    axis, ones = channel_axis(producer), (1,) * len(shape)
    allowed = (ones, with_extent(ones, axis, shape[axis]))
    if array is None or with_rank(array.shape, len(shape)) not in allowed:
        return None
    return np.broadcast_to(array.reshape(-1), shape[axis]).astype(F64)


RULES: list[Rule] = [
    absorb_zero_padding,
    conv_3d_to_2d,
    simplify_adaptive_pool,
    matmul_to_linear,
    drop_reshapes_around_linear,
    absorb_channel_constant,
]
