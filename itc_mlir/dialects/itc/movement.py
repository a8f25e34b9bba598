"""Data movement ops, which rearrange elements without doing arithmetic."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import prod

import numpy as np
from xdsl.dialects.builtin import I64, DenseArrayBase, IntegerAttr, TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
)

from itc_mlir.dialects.dims import DimsAttr, dims_attribute
from itc_mlir.dialects.itc.base import (
    TYPES,
    ItcOp,
    common_dtype,
    possibly,
    require,
    require_axis,
    require_broadcast,
    require_shape,
    with_extent,
)
from itc_mlir.dialects.itc.syntax import Size, Sizes, size_attribute, size_in
from itc_mlir.dialects.itc.window import unless_all
from itc_mlir.dialects.types import Shape, dtype_of, shape_of, tensor_type
from itc_mlir.support.sizes import Dim


@irdl_op_definition
class ReshapeOp(ItcOp):
    """Give the input the result's shape, in row-major order. `flatten` is imported as this op."""

    name = "itc.reshape"
    input = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = f"$input {TYPES}"

    def __init__(self, input: SSAValue, shape: Sequence[int]) -> None:
        self._build([input], tensor_type(shape, dtype_of(input)))

    def shape_rule(self) -> TensorType:
        before, after = shape_of(self.input), shape_of(self.result)
        require(prod(before) == prod(after), f"cannot reshape {[*before]} to {[*after]}")
        return tensor_type(after, dtype_of(self.input))


@irdl_op_definition
class BroadcastOp(ItcOp):
    """Broadcast the input to the result's shape, as NumPy does."""

    name = "itc.broadcast"
    input = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = f"$input {TYPES}"

    def __init__(self, input: SSAValue, shape: Sequence[int]) -> None:
        self._build([input], tensor_type(shape, dtype_of(input)))

    def shape_rule(self) -> TensorType:
        require_broadcast(self.input, shape_of(self.result), "input")
        return tensor_type(shape_of(self.result), dtype_of(self.input))


@irdl_op_definition
class TransposeOp(ItcOp):
    """Axis `i` of the result is axis `permutation[i]` of the input."""

    name = "itc.transpose"
    input = operand_def(TensorType)
    result = result_def(TensorType)
    permutation = prop_def(DenseArrayBase[I64])
    assembly_format = f"$input $permutation {TYPES}"

    def __init__(self, input: SSAValue, permutation: Sequence[int]) -> None:
        self._build([input], permutation=permutation)

    def shape_rule(self) -> TensorType:
        shape, order = shape_of(self.input), self.permutation.get_values()
        require(sorted(order) == [*range(len(shape))], f"{[*order]} does not permute the axes")
        return tensor_type([shape[axis] for axis in order], dtype_of(self.input))


@irdl_op_definition
class SliceOp(ItcOp):
    """Take a strided slice.

    Along each axis it begins at `start`, advances by `step`, and takes as many elements as the
    result type has.
    """

    name = "itc.slice"
    input = operand_def(TensorType)
    result = result_def(TensorType)
    start = prop_def(DenseArrayBase[I64] | DimsAttr)
    step = opt_prop_def(DenseArrayBase[I64])
    custom_directives = (Sizes,)
    assembly_format = f"$input `start` custom<Sizes>($start) (`step` $step^)? {TYPES}"

    def __init__(
        self, input: SSAValue, start: Shape, shape: Shape, step: Shape | None = None
    ) -> None:
        declared = tensor_type(shape, dtype_of(input))
        self._build([input], declared, start=dims_attribute(start), step=unless_all(step, 1))

    @property
    def steps(self) -> Shape:
        return (1,) * len(self.start) if self.step is None else self.step.get_values()

    def shape_rule(self) -> TensorType:
        columns = shape_of(self.input), shape_of(self.result), self.start.get_values(), self.steps
        require(len({*map(len, columns)}) == 1, "start, step and result need the input's rank")
        require(min(self.steps, default=1) > 0, "steps must be positive")
        for axis, margins in enumerate(self._margins()):
            require(possibly(*margins), f"the slice leaves the input along axis {axis}")
        return tensor_type(shape_of(self.result), dtype_of(self.input))

    def conditions(self) -> Iterable[Dim]:
        return chain(*self._margins())

    def _margins(self) -> Iterator[tuple[Dim, Dim]]:
        columns = shape_of(self.input), shape_of(self.result), self.start.get_values(), self.steps
        for extent, count, start, step in zip(*columns, strict=True):
            yield start, extent - (start + (count - 1) * step + 1 if count else start)


@irdl_op_definition
class ConcatOp(ItcOp):
    """Concatenate the inputs along an axis."""

    name = "itc.concat"
    inputs = var_operand_def(TensorType)
    result = result_def(TensorType)
    axis = prop_def(IntegerAttr[I64])
    assembly_format = f"$inputs `axis` $axis {TYPES}"

    def __init__(self, inputs: Sequence[SSAValue], axis: int) -> None:
        self._build([inputs], axis=axis)

    def shape_rule(self) -> TensorType:
        require(self.inputs, "at least one input is needed")
        axis, first = self.axis.value.data, shape_of(self.inputs[0])
        extents = [shape_of(part)[require_axis(part, axis)] for part in self.inputs]
        for part, extent in zip(self.inputs, extents, strict=True):
            require_shape(part, with_extent(first, axis, extent), "joined input")
        return tensor_type(with_extent(first, axis, sum(extents)), common_dtype(*self.inputs))


@irdl_op_definition
class PadOp(ItcOp):
    """Pad the input with the scalar `fill`.

    `padding` lists the padding before each axis, then the padding after each axis.
    """

    name = "itc.pad"
    input = operand_def(TensorType)
    fill = operand_def(TensorType)
    result = result_def(TensorType)
    padding = prop_def(DenseArrayBase[I64] | DimsAttr)
    custom_directives = (Sizes,)
    assembly_format = f"$input `,` $fill `padding` custom<Sizes>($padding) {TYPES}"

    def __init__(self, input: SSAValue, fill: SSAValue, before: Shape, after: Shape) -> None:
        self._build([input, fill], padding=dims_attribute((*before, *after)))

    @property
    def before(self) -> Shape:
        return self.padding.get_values()[: len(self.padding) // 2]

    @property
    def after(self) -> Shape:
        return self.padding.get_values()[len(self.padding) // 2 :]

    def shape_rule(self) -> TensorType:
        shape = shape_of(self.input)
        require(len(self.padding) == 2 * len(shape), f"padding needs {2 * len(shape)} values")
        require(possibly(*self.conditions()), "padding must not be negative")
        require_shape(self.fill, (), "fill value")
        padded = map(sum, zip(self.before, shape, self.after, strict=True))
        return tensor_type(padded, common_dtype(self.input, self.fill))

    def conditions(self) -> Iterable[Dim]:
        return self.before + self.after


@irdl_op_definition
class ArangeOp(ItcOp):
    """A vector of consecutive `i64` values from `start`, or just `start` if the result is a scalar.

    With dynamic shapes, it replaces the constants that depend on a size, such as positions.
    """

    name = "itc.arange"
    result = result_def(TensorType)
    start = prop_def(IntegerAttr[I64] | DimsAttr)
    custom_directives = (Size,)
    assembly_format = "`start` custom<Size>($start) attr-dict `:` type($result)"

    def __init__(self, shape: Shape, start: Dim = 0) -> None:
        self._build([], tensor_type(shape, np.int64), start=size_attribute(start))

    @property
    def first(self) -> Dim:
        return size_in(self.start)

    def shape_rule(self) -> TensorType:
        require(len(shape_of(self.result)) <= 1, "the result is a vector or a scalar")
        return tensor_type(shape_of(self.result), np.int64)
