"""Batch norm, and the ops that normalize along one axis."""

from abc import ABC

from xdsl.dialects.builtin import I64, Float64Type, FloatAttr, IntegerAttr, TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def

from itc_mlir.dialects.itc.base import (
    TYPES,
    ItcOp,
    common_dtype,
    require,
    require_axis,
    require_dtype,
    require_shape,
)
from itc_mlir.dialects.itc.elementwise import REALS
from itc_mlir.dialects.itc.syntax import Real
from itc_mlir.dialects.types import shape_of, tensor_type


@irdl_op_definition
class BatchNormOp(ItcOp):
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with statistics along axis 1."""

    name = "itc.batch_norm"
    input = operand_def(TensorType)
    mean = operand_def(TensorType)
    variance = operand_def(TensorType)
    scale = operand_def(TensorType)
    bias = operand_def(TensorType)
    result = result_def(TensorType)
    epsilon = prop_def(FloatAttr[Float64Type])
    custom_directives = (Real,)
    assembly_format = (
        "$input `,` $mean `,` $variance `,` $scale `,` $bias "
        f"`epsilon` custom<Real>($epsilon) {TYPES}"
    )

    def __init__(
        self,
        input: SSAValue,
        mean: SSAValue,
        variance: SSAValue,
        scale: SSAValue,
        bias: SSAValue,
        epsilon: float,
    ) -> None:
        self._build([input, mean, variance, scale, bias], epsilon=float(epsilon))

    def shape_rule(self) -> TensorType:
        shape = shape_of(self.input)
        require_axis(self.input, 1)
        require_dtype(self.input, REALS)
        roles = ("mean", "variance", "scale", "bias")
        for operand, role in zip(self.operands[1:], roles, strict=True):
            require_shape(operand, shape[1:2], role)
        return tensor_type(shape, common_dtype(*self.operands))


class RowNormOp(ItcOp, ABC):
    """These ops normalize along the last axis. Any gain and bias are separate ops that follow."""

    input = operand_def(TensorType)
    result = result_def(TensorType)
    epsilon = prop_def(FloatAttr[Float64Type])
    custom_directives = (Real,)
    assembly_format = f"$input `epsilon` custom<Real>($epsilon) {TYPES}"

    def __init__(self, input: SSAValue, epsilon: float) -> None:
        self._build([input], epsilon=float(epsilon))

    def shape_rule(self) -> TensorType:
        require(shape_of(self.input), "the input needs an axis")
        return tensor_type(shape_of(self.input), require_dtype(self.input, REALS))


@irdl_op_definition
class LayerNormOp(RowNormOp):
    """`(x - mean(x)) / sqrt(variance(x) + epsilon)` along the last axis."""

    name = "itc.layer_norm"


@irdl_op_definition
class RmsNormOp(RowNormOp):
    """`x / sqrt(mean(x * x) + epsilon)` along the last axis."""

    name = "itc.rms_norm"


@irdl_op_definition
class L2NormOp(ItcOp):
    """`x / sqrt(sum(x * x))` along the last axis. A row of zeros stays zeros, as in ONNX."""

    name = "itc.l2_norm"
    input = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = f"$input {TYPES}"

    def __init__(self, input: SSAValue) -> None:
        self._build([input])

    def shape_rule(self) -> TensorType:
        require(shape_of(self.input), "the input needs an axis")
        return tensor_type(shape_of(self.input), require_dtype(self.input, REALS))


@irdl_op_definition
class SoftmaxOp(ItcOp):
    """`exp(x) / sum(exp(x))` along an axis, without overflow. A row of `-inf` gives NaN."""

    name = "itc.softmax"
    input = operand_def(TensorType)
    result = result_def(TensorType)
    axis = prop_def(IntegerAttr[I64])
    assembly_format = f"$input `axis` $axis {TYPES}"

    def __init__(self, input: SSAValue, axis: int) -> None:
        self._build([input], axis=axis)

    def shape_rule(self) -> TensorType:
        require_axis(self.input, self.axis.value.data)
        return tensor_type(shape_of(self.input), require_dtype(self.input, REALS))
