"""Reductions, scans and sorting. NaN propagates through max and min, and sorts as the largest."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from xdsl.dialects.builtin import (
    I64,
    DenseArrayBase,
    IntegerAttr,
    StringAttr,
    TensorType,
    UnitAttr,
)
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def

from itc_mlir.dialects import types
from itc_mlir.dialects.itc.base import (
    TYPES,
    ItcOp,
    require,
    require_axis,
    require_dtype,
    with_extent,
)
from itc_mlir.dialects.itc.elementwise import NUMBERS, ORDERED, REALS
from itc_mlir.dialects.types import DType, shape_of, tensor_type
from itc_mlir.support.sizes import Dim

_DTYPES_OF_KIND = {"sum": NUMBERS, "prod": NUMBERS, "max": ORDERED, "min": ORDERED, "mean": REALS}


def _require_kind(kind: StringAttr, allowed: tuple[str, ...], input: SSAValue) -> DType:
    require(kind.data in allowed, f"expected one of {allowed}")
    return require_dtype(input, _DTYPES_OF_KIND[kind.data])


@irdl_op_definition
class ReduceOp(ItcOp):
    """The `sum`, `prod`, `max`, `min` or `mean` over `axes`.

    The axes are listed in ascending order, and are kept with size 1.
    """

    name = "itc.reduce"
    KINDS: ClassVar = ("sum", "prod", "max", "min", "mean")
    input = operand_def(TensorType)
    result = result_def(TensorType)
    kind = prop_def(StringAttr)
    axes = prop_def(DenseArrayBase[I64])
    assembly_format = f"$kind $input `axes` $axes {TYPES}"

    def __init__(self, kind: str, input: SSAValue, axes: Sequence[int]) -> None:
        self._build([input], kind=StringAttr(kind), axes=sorted(axes))

    def shape_rule(self) -> TensorType:
        shape, axes = shape_of(self.input), self.axes.get_values()
        require(axes and [*axes] == sorted({*axes}), "the axes must be distinct and ascending")
        for axis in axes:
            extent = shape[require_axis(self.input, axis)]
            require(extent or self.kind.data not in ("max", "min"), "an empty axis has no extreme")
        reduced = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
        return tensor_type(reduced, _require_kind(self.kind, self.KINDS, self.input))

    def conditions(self) -> Iterable[Dim]:
        axes = self.axes.get_values() if self.kind.data in ("max", "min") else ()
        return (shape_of(self.input)[axis] - 1 for axis in axes)


@irdl_op_definition
class ArgReduceOp(ItcOp):
    """The first index of the `max` or `min` along an axis, which is kept with size 1."""

    name = "itc.arg_reduce"
    input = operand_def(TensorType)
    result = result_def(TensorType)
    kind = prop_def(StringAttr)
    axis = prop_def(IntegerAttr[I64])
    assembly_format = f"$kind $input `axis` $axis {TYPES}"

    def __init__(self, kind: str, input: SSAValue, axis: int) -> None:
        self._build([input], kind=StringAttr(kind), axis=axis)

    def shape_rule(self) -> TensorType:
        shape, axis = shape_of(self.input), require_axis(self.input, self.axis.value.data)
        require(shape[axis], "an empty axis has no extreme")
        _require_kind(self.kind, ("max", "min"), self.input)
        return tensor_type(with_extent(shape, axis, 1), types.I64)

    def conditions(self) -> Iterable[Dim]:
        return [shape_of(self.input)[self.axis.value.data] - 1]


@irdl_op_definition
class ScanOp(ItcOp):
    """The inclusive cumulative `sum`, `prod`, `max` or `min` along an axis."""

    name = "itc.scan"
    KINDS: ClassVar = ("sum", "prod", "max", "min")
    input = operand_def(TensorType)
    result = result_def(TensorType)
    kind = prop_def(StringAttr)
    axis = prop_def(IntegerAttr[I64])
    assembly_format = f"$kind $input `axis` $axis {TYPES}"

    def __init__(self, kind: str, input: SSAValue, axis: int) -> None:
        self._build([input], kind=StringAttr(kind), axis=axis)

    def shape_rule(self) -> TensorType:
        require_axis(self.input, self.axis.value.data)
        return tensor_type(shape_of(self.input), _require_kind(self.kind, self.KINDS, self.input))


@irdl_op_definition
class SortOp(ItcOp):
    """Stable-sort along the last axis, and return the values and their original indices."""

    name = "itc.sort"
    input = operand_def(TensorType)
    values = result_def(TensorType)
    indices = result_def(TensorType)
    descending = opt_prop_def(UnitAttr)
    assembly_format = f"$input (`descending` $descending^)? {TYPES}"

    def __init__(self, input: SSAValue, descending: bool = False) -> None:
        self._build([input], descending=descending)

    def shape_rule(self) -> tuple[TensorType, TensorType]:
        shape = shape_of(self.input)
        require(shape, "the input needs an axis")
        return tensor_type(shape, require_dtype(self.input, ORDERED)), tensor_type(shape, types.I64)
