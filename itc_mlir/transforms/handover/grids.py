"""Converts between an `Encoding` and the operands of quantize and dequantize ops."""

from math import prod
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.itc.quantization import QUANTIZED
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import F32, F64, I32, I64, Array, DType, Shape, integer_range, shape_of
from itc_mlir.ir.interpreter.itc.quantization import quantize
from itc_mlir.support.errors import InputError, UnsupportedError
from itc_mlir.transforms.handover.encoding import Encoding
from itc_mlir.transforms.quantization.annotation import SYMMETRIC
from itc_mlir.transforms.values import with_rank, without_repeats


def _kind(dtype: DType) -> tuple[int, bool]:
    """The bits, and whether they are signed."""
    low, high = integer_range(dtype)
    return (high - low).bit_length(), low < 0


_DTYPES = {_kind(dtype): dtype for dtype in QUANTIZED}
BIAS_BITS = 32


class FittedEncoding(NamedTuple):
    """An encoding whose scale and zero point are scalars or have the tensor's rank."""

    scale: Array
    zero_point: Array
    group: int | None
    axis: int | None

    def per_element(self, entries: Array, shape: Shape) -> Array:
        if self.group is None or self.axis is None:
            return entries
        return entries.take(np.arange(shape[self.axis]) // self.group, self.axis)

    def integers(self, array: Array) -> Array:
        return quantize(array, *(self.per_element(entries, array.shape) for entries in self[:2]))


def encoding_of(op: itc.ScaledOp) -> Encoding:
    scale, zero_point = map(itc.constant_value, (op.scale, op.zero_point))
    if scale is None or zero_point is None:
        raise dynamic_range_error(op)
    shape, (bits, signed) = shape_of(op.input), _kind(zero_point.dtype)
    unsigned = zero_point.astype(F32).astype(I64) + signed * 2 ** (bits - 1)
    extents = with_rank(np.broadcast_shapes(scale.shape, zero_point.shape), len(shape))
    varying, block = [axis for axis, extent in enumerate(extents) if extent > 1], None
    if op.group is not None and op.axis is not None:
        axis, block = op.axis.value.data, op.group.value.data
    elif len(varying) > 1:
        axis, block = varying[-1], 1
    else:
        axis = next(iter(varying), None)
    if block and axis is not None:
        extents = (*shape[:axis], -(-shape[axis] // block), *extents[axis + 1 :])
    stored = extents if block else [extents[axis] for axis in varying]
    scale, unsigned = (np.broadcast_to(one, extents).reshape(stored) for one in (scale, unsigned))
    symmetric = SYMMETRIC in op.attributes or (signed and not zero_point.astype(F32).any())
    return Encoding(bits, scale, unsigned, symmetric, signed, axis, block)


def dynamic_range_error(op: itc.ItcOp) -> UnsupportedError:
    return UnsupportedError(
        f"{describe(op)} has a dynamic range, and edge toolchains take only fixed ones\n"
        "hint: quantize with calibration data and a static preset, such as w8a8"
    )


def fitted(encoding: Encoding, shape: Shape, name: str) -> FittedEncoding:
    dtype = _DTYPES.get((encoding.bits, encoding.signed))
    if dtype is None:
        raise UnsupportedError(f"{name} has {encoding.bits} bits; ITC quantizes to 4, 8 or 16")
    extents, axis = _layout(encoding, shape, name)
    zero_point = encoding.stored_zero_point.astype(I32).astype(dtype).reshape(extents)
    return FittedEncoding(encoding.scale.reshape(extents), zero_point, encoding.block, axis)


def rounded_bias(array: Array, encoding: Encoding, name: str) -> Array:
    """ITC adds biases in float, which holds the values of a 32-bit grid closely enough."""
    extents, _ = _layout(encoding, array.shape, name)
    low, high, scale = (one.reshape(extents) for one in (*encoding.ends, encoding.scale))
    return np.asarray((np.rint(array / scale.astype(F64)) * scale).clip(low, high), F32)


def _layout(encoding: Encoding, shape: Shape, name: str) -> tuple[Shape, int | None]:
    """The scale's shape beside the tensor's, and the axis of its channels or blocks."""
    given, block = encoding.scale.shape, encoding.block
    if not given and not block:
        return (), None
    axis = int(bool(block)) if encoding.axis is None else encoding.axis
    if -len(shape) <= axis < len(shape):
        axis, ones = axis % len(shape), (1,) * len(shape)
        whole = with_extent(shape, axis, -(-shape[axis] // (block or 1)))
        if block:
            options = [whole, (*whole[: axis + 1], *ones[axis + 1 :])]
        else:
            options = [with_extent(ones, axis, shape[axis])]
        for extents in options:
            if prod(extents) == prod(given) and (len(given) < 2 or given == extents[: len(given)]):
                return extents, axis
    unit = f"blocks of {block}" if block else "channels"
    raise InputError(
        f"{name} has shape {[*shape]}, which {[*given]} scales for {unit} along axis {axis} "
        "do not fit"
    )


def dequantized_weight(array: Array, encoding: Encoding, name: str) -> SSAValue:
    grid = fitted(encoding, array.shape, name)
    integers = itc.ParameterOp(name, np.asarray(grid.integers(array))).result
    return _scaled(itc.DequantizeOp, integers, grid, encoding, name)


def round_trip(value: SSAValue, encoding: Encoding, name: str) -> SSAValue:
    grid = fitted(encoding, shape_of(value), name)
    integers = _scaled(itc.QuantizeOp, value, grid, encoding, name)
    return _scaled(itc.DequantizeOp, integers, grid, encoding, name)


def _scaled(
    kind: type[itc.ScaledOp], value: SSAValue, grid: FittedEncoding, encoding: Encoding, name: str
) -> SSAValue:
    zero_point = grid.zero_point if grid.group else without_repeats(grid.zero_point)
    op = kind(
        value,
        itc.constant_op(grid.scale, f"{name}_scale").result,
        itc.constant_op(zero_point, f"{name}_zero_point").result,
        *((grid.group, grid.axis) if grid.group else ()),
    )
    if encoding.symmetric and not encoding.signed:
        op.attributes[SYMMETRIC] = UnitAttr()
    return op.result
