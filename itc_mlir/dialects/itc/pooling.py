"""Pooling of `[batch, channels, *space]`, with one to three spatial axes."""

from abc import ABC
from functools import reduce
from math import prod

import numpy as np
from xdsl.dialects.builtin import I64, DenseArrayBase, IntegerAttr, TensorType, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def

from itc_mlir.dialects.itc.base import TYPES, ItcOp, require, require_dtype
from itc_mlir.dialects.itc.elementwise import NUMBERS, REALS
from itc_mlir.dialects.itc.window import Window, unless_all
from itc_mlir.dialects.types import Array, Shape, dtype_of, shape_of, tensor_type

_WINDOW_SYNTAX = (
    "$input `size` $size (`stride` $stride^)? (`padding` $padding^)? (`dilation` $dilation^)? "
    "(`ceil_mode` $ceil_mode^)? "
)


class PoolOp(ItcOp, ABC):
    """These ops slide a window. The stride defaults to 1, and `padding` is as in `itc.conv`."""

    input = operand_def(TensorType)
    result = result_def(TensorType)
    size = prop_def(DenseArrayBase[I64])
    stride = opt_prop_def(DenseArrayBase[I64])
    padding = opt_prop_def(DenseArrayBase[I64])
    dilation = opt_prop_def(DenseArrayBase[I64])
    ceil_mode = opt_prop_def(UnitAttr)

    @property
    def window(self) -> Window:
        size, ceil_mode = self.size.get_values(), self.ceil_mode is not None
        require(1 <= len(size) <= 3, "the window needs one to three axes")
        window = Window.from_properties(size, self.stride, self.padding, self.dilation, ceil_mode)
        return window.trimmed_to(shape_of(self.input)[2:])

    def _build_pool(self, input: SSAValue, window: Window, **properties: bool | int | None) -> None:
        self._build(
            [input],
            size=window.size,
            stride=unless_all(window.stride, 1),
            padding=unless_all(window.pad_before + window.pad_after, 0),
            dilation=unless_all(window.dilation, 1),
            ceil_mode=window.ceil_mode,
            **properties,
        )

    def _pooled_shape(self) -> Shape:
        shape = shape_of(self.input)
        return (*shape[:2], *self.window.output_size(shape[2:]))


@irdl_op_definition
class MaxPoolOp(PoolOp):
    """The maximum of each window. NaN propagates, and padding is ignored."""

    name = "itc.max_pool"
    assembly_format = _WINDOW_SYNTAX + TYPES

    def __init__(self, input: SSAValue, window: Window) -> None:
        self._build_pool(input, window)

    def shape_rule(self) -> TensorType:
        return tensor_type(self._pooled_shape(), require_dtype(self.input, NUMBERS))


@irdl_op_definition
class AvgPoolOp(PoolOp):
    """The sum of each window, divided by `divisor` or else by the window's number of elements.

    That number includes padding only with `count_padding`. It never includes the part of a window
    that `ceil_mode` lets extend past the padding.
    """

    name = "itc.avg_pool"
    count_padding = opt_prop_def(UnitAttr)
    divisor = opt_prop_def(IntegerAttr[I64])
    assembly_format = (
        f"{_WINDOW_SYNTAX} (`count_padding` $count_padding^)? (`divisor` $divisor^)? {TYPES}"
    )

    def __init__(
        self,
        input: SSAValue,
        window: Window,
        count_padding: bool = False,
        divisor: int | None = None,
    ) -> None:
        self._build_pool(input, window, count_padding=count_padding, divisor=divisor)

    def shape_rule(self) -> TensorType:
        require(self.divisor is None or self.divisor.value.data, "the divisor must not be zero")
        return tensor_type(self._pooled_shape(), require_dtype(self.input, REALS))

    @property
    def has_whole_windows(self) -> bool:
        return self.ceil_mode is None and (self.padding is None or self.count_padding is not None)

    def divisors(self) -> Array:
        """The divisor of each window's sum, which broadcasts to the result's spatial axes."""
        space, dtype = shape_of(self.result)[2:], dtype_of(self.result)
        if self.divisor is not None:
            return np.full((1,) * len(space), self.divisor.value.data, dtype)
        if self.has_whole_windows:
            return np.full((1,) * len(space), prod(self.window.size), dtype)
        window, counts = self.window, list[Array]()
        for axis, extent in enumerate(shape_of(self.input)[2:]):
            before, after = window.pad_before[axis], window.pad_after[axis]
            starts = np.arange(space[axis]) * window.stride[axis] - before
            taps = starts[:, None] + np.arange(window.size[axis]) * window.dilation[axis]
            low, high = (-before, extent + after) if self.count_padding else (0, extent)
            counts.append(((taps >= low) & (taps < high)).sum(axis=1))
        return reduce(np.multiply.outer, counts).astype(dtype)


@irdl_op_definition
class AdaptiveAvgPoolOp(ItcOp):
    """Average-pool to the result's spatial size. The windows may overlap and differ in size."""

    name = "itc.adaptive_avg_pool"
    input = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = f"$input {TYPES}"

    def __init__(self, input: SSAValue, size: Shape) -> None:
        self._build([input], tensor_type((*shape_of(input)[:2], *size), dtype_of(input)))

    def shape_rule(self) -> TensorType:
        shape, pooled = shape_of(self.input), shape_of(self.result)
        require(3 <= len(shape) == len(pooled) <= 5, "input and result need one rank, from 3 to 5")
        require(0 not in shape[2:], "the input's space must not be empty")
        return tensor_type((*shape[:2], *pooled[2:]), require_dtype(self.input, REALS))

    def bounds(self, axis: int) -> tuple[Array, Array]:
        """Where each window starts and ends along one axis of the input."""
        extent, count = shape_of(self.input)[axis], shape_of(self.result)[axis]
        positions = np.arange(count)
        return positions * extent // count, -(-(positions + 1) * extent // count)
