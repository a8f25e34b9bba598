"""Gather and scatter, whose indices are known at run time. An index out of range is an error.

To index along several axes, the importer applies `itc.check_index` to each axis and then flattens
the indices into one.
"""

from typing import ClassVar

from xdsl.dialects.builtin import I64, IntegerAttr, StringAttr, TensorType, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def

from itc_mlir.dialects import types
from itc_mlir.dialects.dims import DimsAttr
from itc_mlir.dialects.itc.base import (
    TYPES,
    ItcOp,
    common_dtype,
    require,
    require_axis,
    require_dtype,
    require_shape,
)
from itc_mlir.dialects.itc.elementwise import NUMBERS, UnaryOp
from itc_mlir.dialects.itc.syntax import Size, size_attribute, size_in
from itc_mlir.dialects.types import dtype_of, shape_of, tensor_type
from itc_mlir.support.sizes import Dim

_INDICES = (types.I32, types.I64)


@irdl_op_definition
class CheckIndexOp(UnaryOp):
    """Fail unless each index is in `[0, bound)`. With `wrap`, negatives count from the end."""

    name = "itc.check_index"
    DTYPES: ClassVar = _INDICES
    bound = prop_def(IntegerAttr[I64] | DimsAttr)
    wrap = opt_prop_def(UnitAttr)
    custom_directives = (Size,)
    assembly_format = (
        "$input `bound` custom<Size>($bound) (`wrap` $wrap^)? attr-dict `:` type($input)"
    )

    def __init__(self, input: SSAValue, bound: int, wrap: bool = False) -> None:
        self._build([input], bound=size_attribute(bound), wrap=wrap)

    @property
    def extent(self) -> Dim:
        return size_in(self.bound)


@irdl_op_definition
class GatherOp(ItcOp):
    """Replace one axis of the input by the axes of `indices`, as `numpy.take` and embedding do."""

    name = "itc.gather"
    input = operand_def(TensorType)
    indices = operand_def(TensorType)
    result = result_def(TensorType)
    axis = prop_def(IntegerAttr[I64])
    assembly_format = f"$input `,` $indices `axis` $axis {TYPES}"

    def __init__(self, input: SSAValue, indices: SSAValue, axis: int) -> None:
        self._build([input, indices], axis=axis)

    def shape_rule(self) -> TensorType:
        shape, indices = shape_of(self.input), shape_of(self.indices)
        axis = require_axis(self.input, self.axis.value.data)
        require_dtype(self.indices, _INDICES, "indices")
        require(shape[axis] or 0 in indices, "an empty axis cannot be indexed")
        return tensor_type((*shape[:axis], *indices, *shape[axis + 1 :]), dtype_of(self.input))


@irdl_op_definition
class ScatterOp(ItcOp):
    """Return a copy of the input with each `updates[i]` combined into row `indices[i]`.

    Updates are applied in order of `i`. `combine` is `replace`, `sum`, `prod`, `max` or `min`.
    """

    name = "itc.scatter"
    COMBINES: ClassVar = ("replace", "sum", "prod", "max", "min")
    input = operand_def(TensorType)
    indices = operand_def(TensorType)
    updates = operand_def(TensorType)
    result = result_def(TensorType)
    combine = prop_def(StringAttr)
    assembly_format = f"$combine $input `,` $indices `,` $updates {TYPES}"

    def __init__(
        self, input: SSAValue, indices: SSAValue, updates: SSAValue, combine: str = "replace"
    ) -> None:
        self._build([input, indices, updates], combine=StringAttr(combine))

    def shape_rule(self) -> TensorType:
        shape, indices = shape_of(self.input), shape_of(self.indices)
        require(self.combine.data in self.COMBINES, f"expected one of {self.COMBINES}")
        require(shape and len(indices) == 1, "the input needs an axis, and the indices exactly one")
        require(shape[0] or not indices[0], "an empty axis cannot be indexed")
        require_dtype(self.indices, _INDICES, "indices")
        require_shape(self.updates, (*indices, *shape[1:]), "updates")
        if self.combine.data != "replace":
            require_dtype(self.input, NUMBERS)
        return tensor_type(shape, common_dtype(self.input, self.updates))
