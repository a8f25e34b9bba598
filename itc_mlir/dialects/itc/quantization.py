"""Conversion between floats and integers, and the matrix product of group-quantized operands."""

from abc import ABC

from xdsl.dialects.builtin import I64, IntegerAttr, TensorType, i64
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def

from itc_mlir.dialects import types
from itc_mlir.dialects.itc.base import (
    TYPES,
    ItcOp,
    common_dtype,
    require,
    require_axis,
    require_broadcast,
    require_dtype,
    require_shape,
    with_extent,
)
from itc_mlir.dialects.itc.elementwise import ElementwiseOp
from itc_mlir.dialects.types import F32, DType, Shape, integer_range, shape_of, tensor_type

QUANTIZED = (types.I4, types.U4, types.I8, types.U8, types.I16, types.U16)


class ScaledOp(ElementwiseOp, ABC):
    """The scale and zero point broadcast to the input, so they can be per-tensor or per-channel.

    With `group G axis A`, each scale and zero point applies to `G` consecutive elements along axis
    `A`. The last group may be shorter.
    """

    input = operand_def(TensorType)
    scale = operand_def(TensorType)
    zero_point = operand_def(TensorType)
    result = result_def(TensorType)
    group = opt_prop_def(IntegerAttr[I64])
    axis = opt_prop_def(IntegerAttr[I64])
    assembly_format = (
        f"$input `,` $scale `,` $zero_point (`group` $group^)? (`axis` $axis^)? {TYPES}"
    )

    def __init__(
        self,
        input: SSAValue,
        scale: SSAValue,
        zero_point: SSAValue,
        group: int | None = None,
        axis: int | None = None,
    ) -> None:
        self._build([input, scale, zero_point], group=group, axis=axis)

    @property
    def fusable(self) -> bool:
        return self.group is None

    def _integer_dtype(self) -> DType:
        shape = shape_of(self.input)
        require((self.group is None) == (self.axis is None), "group and axis go together")
        if self.group is not None and self.axis is not None:
            group, axis = self.group.value.data, require_axis(self.input, self.axis.value.data)
            require(group > 0, "the group size must be positive")
            shape = with_extent(shape, axis, -(-shape[axis] // group))
        require_dtype(self.scale, [F32], "scale")
        require_broadcast(self.scale, shape, "scale")
        require_broadcast(self.zero_point, shape, "zero point")
        return require_dtype(self.zero_point, QUANTIZED, "zero point")


@irdl_op_definition
class QuantizeOp(ScaledOp):
    """`clamp(round_half_even(x / scale) + zero_point)`, in the zero point's type, as in ONNX."""

    name = "itc.quantize"

    def shape_rule(self) -> TensorType:
        require_dtype(self.input, [F32])
        return tensor_type(shape_of(self.input), self._integer_dtype())


@irdl_op_definition
class DequantizeOp(ScaledOp):
    """`(q - zero_point) * scale`."""

    name = "itc.dequantize"

    def shape_rule(self) -> TensorType:
        self._integer_dtype()
        common_dtype(self.input, self.zero_point)
        return tensor_type(shape_of(self.input), F32)


class GroupwiseOp(ItcOp, ABC):
    """It takes `group` neighbours at a time along `axis`, which is the last by default."""

    input = operand_def(TensorType)
    group = prop_def(IntegerAttr[I64])
    axis = opt_prop_def(IntegerAttr[I64])

    @property
    def along(self) -> int:
        return len(shape_of(self.input)) - 1 if self.axis is None else self.axis.value.data

    @property
    def split_shape(self) -> Shape:
        """The input's shape, with an axis for the groups and the next for their members."""
        shape, axis, size = shape_of(self.input), self.along, self.group.value.data
        return *shape[:axis], shape[axis] // size, size, *shape[axis + 1 :]

    def _groups(self) -> int:
        extent = shape_of(self.input)[require_axis(self.input, self.along)]
        size = self.group.value.data
        require(size > 0 and extent % size == 0, "groups must fill the axis")
        require_dtype(self.input, [F32])
        return extent // size


@irdl_op_definition
class HadamardOp(GroupwiseOp):
    """Scale each feature by its `gain`, and multiply each `group` by Sylvester's Hadamard matrix.

    The groups lie along `axis`, which is the last by default, and their size is a power of two.
    The matrix holds 1 and -1, so one large feature is spread evenly over its group.
    """

    name = "itc.hadamard"
    input = operand_def(TensorType)
    gain = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = f"$input `,` $gain `group` $group (`axis` $axis^)? {TYPES}"

    def __init__(
        self, input: SSAValue, gain: SSAValue, group: int, axis: int | None = None
    ) -> None:
        self._build([input, gain], group=group, axis=axis)

    def shape_rule(self) -> TensorType:
        size = self.group.value.data
        require_shape(self.gain, (self._groups() * size,), "gain")
        require(size.bit_count() == 1 and size <= 256, "the group must be a power of two up to 256")
        return tensor_type(shape_of(self.input), common_dtype(self.input, self.gain))


@irdl_op_definition
class DynamicQuantizeOp(GroupwiseOp):
    """Quantize each `group` along `axis` to `i8`, with scale `max(|x|) / 127`.

    The axis is the last by default. A group of zeros gets the smallest normal float as its scale.
    """

    name = "itc.dynamic_quantize"
    values = result_def(TensorType)
    scales = result_def(TensorType)
    assembly_format = f"$input `group` $group (`axis` $axis^)? {TYPES}"

    def __init__(self, input: SSAValue, group: int, axis: int | None = None) -> None:
        self._build([input], group=group, axis=axis)

    def shape_rule(self) -> tuple[TensorType, TensorType]:
        shape, groups = shape_of(self.input), self._groups()
        return tensor_type(shape, types.I8), tensor_type(
            with_extent(shape, self.along, groups), F32
        )


@irdl_op_definition
class GroupedLinearOp(ItcOp):
    """`itc.linear` on integers, with one scale per `group` features. `group` is a multiple of 8.

    Each group's products `(input - zero_point) * (weight - weight_zero_point)` are summed exactly,
    scaled, and added in `f32`. `input_scale` broadcasts to `[..., groups]`, and the weight's scale
    and zero point to `[out_features, groups]`.
    """

    name = "itc.grouped_linear"
    input = operand_def(TensorType)
    input_scale = operand_def(TensorType)
    weight = operand_def(TensorType)
    weight_scale = operand_def(TensorType)
    weight_zero_point = operand_def(TensorType)
    result = result_def(TensorType)
    group = prop_def(IntegerAttr[I64])
    zero_point = prop_def(IntegerAttr[I64], default_value=IntegerAttr(0, i64))
    assembly_format = (
        "$input `,` $input_scale `,` $weight `,` $weight_scale `,` $weight_zero_point "
        f"`group` $group (`zero_point` $zero_point^)? {TYPES}"
    )

    def __init__(
        self,
        input: SSAValue,
        input_scale: SSAValue,
        weight: SSAValue,
        weight_scale: SSAValue,
        weight_zero_point: SSAValue,
        group: int,
        zero_point: int = 0,
    ) -> None:
        operands = [input, input_scale, weight, weight_scale, weight_zero_point]
        self._build(operands, group=group, zero_point=zero_point)

    def shape_rule(self) -> TensorType:
        shape, matrix, group = shape_of(self.input), shape_of(self.weight), self.group.value.data
        require(shape and matrix[1:] == shape[-1:], "the weight does not fit the input's features")
        require(group > 0 and group % 8 == 0, "the group size must be a multiple of 8")
        require(shape[-1] % group == 0, "groups must fill the last axis")
        low, high = integer_range(require_dtype(self.input, [types.I8, types.U8]))
        require(low <= self.zero_point.value.data <= high, "the zero point is out of range")
        require_dtype(self.weight, [types.I4, types.U4, types.I8, types.U8], "weight")
        common_dtype(self.weight, self.weight_zero_point)
        require_dtype(self.input_scale, [F32], "input scale")
        require_dtype(self.weight_scale, [F32], "weight scale")
        groups = shape[-1] // group
        require_broadcast(self.input_scale, (*shape[:-1], groups), "input scale")
        require_broadcast(self.weight_scale, (matrix[0], groups), "weight scale")
        require_broadcast(self.weight_zero_point, (matrix[0], groups), "weight zero point")
        return tensor_type((*shape[:-1], matrix[0]), F32)
