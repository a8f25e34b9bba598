"""A convolution whose pixels have scales of their own, as a grouped linear over its windows."""

from math import prod

import numpy as np
from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import I64, dtype_of, shape_of
from itc_mlir.transforms.constant_folding import fold_constant
from itc_mlir.transforms.values import derived, reshaped


def product_of_windows(
    op: itc.ConvOp, values: SSAValue, zero_point: int, scales: SSAValue, weight: itc.DequantizeOp
) -> SSAValue:
    """Only bytes are repeated, since the pixels were quantized before their windows are cut."""
    channels, rank = shape_of(values)[1], len(shape_of(values))
    spare = -channels % 8
    integers, scale = (np.asarray(itc.constant_value(x)) for x in weight.operands[:2])
    filters = np.zeros((len(integers), *integers.shape[2:], channels + spare), integers.dtype)
    filters[..., :channels] = np.moveaxis(integers, 1, -1)
    product = itc.GroupedLinearOp(
        _windows(op, values, zero_point, spare),
        _windows(op, scales, 0, 0),
        derived(filters.reshape(len(filters), -1), weight.input, "by_window"),
        derived(scale.reshape(-1, 1), weight.scale, "by_window"),
        itc.ConstantOp(np.zeros((), integers.dtype)).result,
        (channels + spare) // shape_of(scales)[1],
        zero_point,
    )
    product.location = op.location
    return itc.TransposeOp(product.result, [0, rank - 1, *range(1, rank - 1)]).result


def _windows(op: itc.ConvOp, image: SSAValue, fill: int, more_channels: int) -> SSAValue:
    """`[batch, *positions, taps * channels]`"""
    window, positions = op.window, shape_of(op.result)[2:]
    image = itc.TransposeOp(image, [0, *range(2, len(shape_of(image))), 1]).result
    before, after = (0, *window.pad_before, 0), (0, *window.pad_after, more_channels)
    if any(before + after):
        filler = itc.ConstantOp(np.array(fill, dtype_of(image))).result
        image = itc.PadOp(image, filler, before, after).result
    batch, *space, channels = shape_of(image)
    pixels, rank = _numbers(0), len(space)
    for axis, count in enumerate(positions):
        starts = itc.MulOp(itc.ArangeOp((count,)).result, _numbers(window.stride[axis])).result
        taps = np.indices(window.size)[axis].reshape(-1) * window.dilation[axis]
        along = itc.AddOp(reshaped(starts, (count, *[1] * (rank - axis))), _numbers(taps)).result
        pixels = itc.AddOp(
            itc.MulOp(pixels, itc.ArangeOp((), space[axis]).result).result, along
        ).result
    gathered = itc.GatherOp(reshaped(image, (batch, prod(space), channels)), pixels, 1).result
    return reshaped(gathered, (batch, *positions, prod(window.size) * channels))


def _numbers(numbers: object) -> SSAValue:
    return itc.constant_op(np.array(numbers, I64), "taps").result


def fold_positions(op: itc.AddOp | itc.MulOp | itc.ArangeOp | itc.ReshapeOp) -> SSAValue | None:
    """Where sizes are fixed, the numbers of each window's pixels are constants."""
    return fold_constant(op) if dtype_of(op.result) == I64 else None
