"""Elementwise ops, whose operands broadcast as in NumPy.

All operands have the same element type, because the importer turns type promotion into explicit
casts. Half-precision floats can only be cast, moved and selected.
"""

from abc import ABC
from typing import ClassVar

from numpy.typing import DTypeLike
from xdsl.dialects.builtin import Float64Type, FloatAttr, StringAttr, TensorType, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import (
    VarConstraint,
    base,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
)

from itc_mlir.dialects.itc.base import (
    TYPES,
    ItcOp,
    broadcast_shape,
    common_dtype,
    require,
    require_dtype,
)
from itc_mlir.dialects.itc.syntax import Real
from itc_mlir.dialects.types import (
    BOOL,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    DType,
    Shape,
    dtype_of,
    shape_of,
    tensor_type,
)

REALS = (F32, F64)
WHOLES = (I8, I16, I32, I64, U8, U16, U32, U64)
NUMBERS = REALS + WHOLES
BITS = (BOOL, *WHOLES)
ORDERED = (BOOL, *NUMBERS)


class ElementwiseOp(ItcOp, ABC):
    """The base class of elementwise ops, which are the ops that an epilogue may contain."""

    @property
    def fusable(self) -> bool:
        return True

    def broadcast_operands(self) -> Shape:
        return broadcast_shape(*map(shape_of, self.operands))


class UnaryOp(ElementwiseOp, ABC):
    DTYPES: ClassVar[tuple[DType, ...]] = REALS
    T: ClassVar = VarConstraint("T", base(TensorType))
    input = operand_def(T)
    result = result_def(T)
    assembly_format = "$input attr-dict `:` type($input)"

    def __init__(self, input: SSAValue) -> None:
        self._build([input])

    def shape_rule(self) -> TensorType:
        return tensor_type(shape_of(self.input), require_dtype(self.input, self.DTYPES))


class BinaryOp(ElementwiseOp, ABC):
    DTYPES: ClassVar[tuple[DType, ...]] = NUMBERS
    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = f"$lhs `,` $rhs {TYPES}"

    def __init__(self, lhs: SSAValue, rhs: SSAValue) -> None:
        self._build([lhs, rhs])

    def shape_rule(self) -> TensorType:
        require_dtype(self.lhs, self.DTYPES)
        return tensor_type(self.broadcast_operands(), common_dtype(self.lhs, self.rhs))


@irdl_op_definition
class AddOp(BinaryOp):
    """The sum. Integers wrap around on overflow."""

    name = "itc.add"


@irdl_op_definition
class SubOp(BinaryOp):
    """The difference."""

    name = "itc.sub"


@irdl_op_definition
class MulOp(BinaryOp):
    """The product."""

    name = "itc.mul"


@irdl_op_definition
class DivOp(BinaryOp):
    """The quotient. For integers it is rounded toward zero, and a zero divisor is an error."""

    name = "itc.div"


@irdl_op_definition
class RemOp(BinaryOp):
    """The remainder with the sign of `lhs`, as C's `fmod` and `%` give it."""

    name = "itc.rem"


@irdl_op_definition
class PowOp(BinaryOp):
    """`lhs` to the power of `rhs`."""

    name = "itc.pow"
    DTYPES: ClassVar = REALS


@irdl_op_definition
class Atan2Op(BinaryOp):
    """The angle of the point (`rhs`, `lhs`)."""

    name = "itc.atan2"
    DTYPES: ClassVar = REALS


@irdl_op_definition
class MaximumOp(BinaryOp):
    """The larger operand, or NaN if either is NaN."""

    name = "itc.maximum"
    DTYPES: ClassVar = ORDERED


@irdl_op_definition
class MinimumOp(BinaryOp):
    """The smaller operand, or NaN if either is NaN."""

    name = "itc.minimum"
    DTYPES: ClassVar = ORDERED


@irdl_op_definition
class AndOp(BinaryOp):
    """Bitwise and."""

    name = "itc.and"
    DTYPES: ClassVar = BITS


@irdl_op_definition
class OrOp(BinaryOp):
    """Bitwise or."""

    name = "itc.or"
    DTYPES: ClassVar = BITS


@irdl_op_definition
class XorOp(BinaryOp):
    """Bitwise exclusive or."""

    name = "itc.xor"
    DTYPES: ClassVar = BITS


@irdl_op_definition
class NegOp(UnaryOp):
    """The negation."""

    name = "itc.neg"
    DTYPES: ClassVar = NUMBERS


@irdl_op_definition
class AbsOp(UnaryOp):
    """The absolute value."""

    name = "itc.abs"
    DTYPES: ClassVar = NUMBERS


@irdl_op_definition
class FloorOp(UnaryOp):
    """Round down."""

    name = "itc.floor"


@irdl_op_definition
class CeilOp(UnaryOp):
    """Round up."""

    name = "itc.ceil"


@irdl_op_definition
class RoundOp(UnaryOp):
    """Round to the nearest whole number, ties to even."""

    name = "itc.round"


@irdl_op_definition
class TruncOp(UnaryOp):
    """Round toward zero."""

    name = "itc.trunc"


@irdl_op_definition
class SqrtOp(UnaryOp):
    """The square root."""

    name = "itc.sqrt"


@irdl_op_definition
class RsqrtOp(UnaryOp):
    """`1 / sqrt(x)`."""

    name = "itc.rsqrt"


@irdl_op_definition
class ExpOp(UnaryOp):
    """The exponential."""

    name = "itc.exp"


@irdl_op_definition
class Expm1Op(UnaryOp):
    """`exp(x) - 1`, accurate near zero."""

    name = "itc.expm1"


@irdl_op_definition
class LogOp(UnaryOp):
    """The natural logarithm."""

    name = "itc.log"


@irdl_op_definition
class Log1pOp(UnaryOp):
    """`log(1 + x)`, accurate near zero."""

    name = "itc.log1p"


@irdl_op_definition
class SinOp(UnaryOp):
    """The sine."""

    name = "itc.sin"


@irdl_op_definition
class CosOp(UnaryOp):
    """The cosine."""

    name = "itc.cos"


@irdl_op_definition
class TanhOp(UnaryOp):
    """The hyperbolic tangent."""

    name = "itc.tanh"


@irdl_op_definition
class ErfOp(UnaryOp):
    """The error function."""

    name = "itc.erf"


@irdl_op_definition
class SigmoidOp(UnaryOp):
    """`1 / (1 + exp(-x))`."""

    name = "itc.sigmoid"


@irdl_op_definition
class ReluOp(UnaryOp):
    """`max(x, 0)`. NaN stays NaN."""

    name = "itc.relu"
    DTYPES: ClassVar = NUMBERS


@irdl_op_definition
class SiluOp(UnaryOp):
    """`x * sigmoid(x)`."""

    name = "itc.silu"


@irdl_op_definition
class MishOp(UnaryOp):
    """`x * tanh(softplus(x))`."""

    name = "itc.mish"


@irdl_op_definition
class GeluOp(UnaryOp):
    """GELU: `x` times the standard normal CDF of `x`. `tanh` selects the tanh approximation."""

    name = "itc.gelu"
    tanh = opt_prop_def(UnitAttr)
    assembly_format = "$input (`tanh` $tanh^)? attr-dict `:` type($input)"

    def __init__(self, input: SSAValue, tanh: bool = False) -> None:
        self._build([input], tanh=tanh)


@irdl_op_definition
class ClampOp(UnaryOp):
    """`min(max(x, low), high)`, where either bound may be absent. NaN stays NaN."""

    name = "itc.clamp"
    low = opt_prop_def(FloatAttr[Float64Type])
    high = opt_prop_def(FloatAttr[Float64Type])
    custom_directives = (Real,)
    assembly_format = (
        "$input (`low` custom<Real>($low)^)? (`high` custom<Real>($high)^)? "
        "attr-dict `:` type($input)"
    )

    def __init__(self, input: SSAValue, low: float | None, high: float | None) -> None:
        low, high = (None if bound is None else float(bound) for bound in (low, high))
        self._build([input], low=low, high=high)


@irdl_op_definition
class CompareOp(BinaryOp):
    """Compare by `eq`, `ne`, `lt`, `le`, `gt` or `ge`. With a NaN operand, only `ne` is true."""

    name = "itc.compare"
    PREDICATES: ClassVar = ("eq", "ne", "lt", "le", "gt", "ge")
    predicate = prop_def(StringAttr)
    assembly_format = f"$lhs $predicate $rhs {TYPES}"

    def __init__(self, predicate: str, lhs: SSAValue, rhs: SSAValue) -> None:
        self._build([lhs, rhs], predicate=StringAttr(predicate))

    def shape_rule(self) -> TensorType:
        require(self.predicate.data in self.PREDICATES, f"expected one of {self.PREDICATES}")
        require_dtype(self.lhs, ORDERED)
        common_dtype(self.lhs, self.rhs)
        return tensor_type(self.broadcast_operands(), BOOL)


@irdl_op_definition
class WhereOp(ElementwiseOp):
    """`if_true` where the condition holds, and `if_false` elsewhere."""

    name = "itc.where"
    condition = operand_def(TensorType)
    if_true = operand_def(TensorType)
    if_false = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = f"$condition `,` $if_true `,` $if_false {TYPES}"

    def __init__(self, condition: SSAValue, if_true: SSAValue, if_false: SSAValue) -> None:
        self._build([condition, if_true, if_false])

    def shape_rule(self) -> TensorType:
        require_dtype(self.condition, [BOOL], "condition")
        return tensor_type(self.broadcast_operands(), common_dtype(self.if_true, self.if_false))


@irdl_op_definition
class CastOp(ElementwiseOp):
    """Convert to another element type, as C does.

    Floats are truncated to integers, integers wrap around, and any nonzero value becomes true.
    """

    name = "itc.cast"
    input = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = f"$input {TYPES}"

    def __init__(self, input: SSAValue, dtype: DTypeLike) -> None:
        self._build([input], tensor_type((), dtype))

    def shape_rule(self) -> TensorType:
        dtype_of(self.input)
        return tensor_type(shape_of(self.input), dtype_of(self.result))


@irdl_op_definition
class BitcastOp(ElementwiseOp):
    """Read each element's bits as another type of number of the same width."""

    name = "itc.bitcast"
    input = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = f"$input {TYPES}"

    def __init__(self, input: SSAValue, dtype: DTypeLike) -> None:
        self._build([input], tensor_type((), dtype))

    def shape_rule(self) -> TensorType:
        before, after = (
            require_dtype(self.input, NUMBERS),
            require_dtype(self.result, NUMBERS, "result"),
        )
        require(before.itemsize == after.itemsize, f"{before} and {after} differ in width")
        return tensor_type(shape_of(self.input), after)
