"""Arithmetic on SSA values, written with Python's operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from xdsl.dialects import arith, cf, math
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IntegerAttr, IntegerType, i64
from xdsl.ir import Attribute, Block, Operation, SSAValue

from itc_mlir.dialects.dims import ExtentOp
from itc_mlir.dialects.types import (
    BF16,
    BOOL,
    F16,
    F32,
    FLOATS,
    I32,
    I64,
    SIGNED,
    DType,
    dtype_of,
    element_type,
    integer_range,
    storage_dtype,
)
from itc_mlir.dialects.upstream import RemfOp
from itc_mlir.support.sizes import Dim, Expr

Number = bool | int | float
OpClass = type[Operation]

# Each operator's op for floats, signed integers and unsigned integers.
_OPERATORS: dict[str, tuple[OpClass | None, OpClass, OpClass]] = {
    "+": (arith.AddfOp, arith.AddiOp, arith.AddiOp),
    "-": (arith.SubfOp, arith.SubiOp, arith.SubiOp),
    "*": (arith.MulfOp, arith.MuliOp, arith.MuliOp),
    "/": (arith.DivfOp, arith.DivSIOp, arith.DivUIOp),
    "%": (RemfOp, arith.RemSIOp, arith.RemUIOp),
    "max": (arith.MaximumfOp, arith.MaxSIOp, arith.MaxUIOp),
    "min": (arith.MinimumfOp, arith.MinSIOp, arith.MinUIOp),
    "&": (None, arith.AndIOp, arith.AndIOp),
    "|": (None, arith.OrIOp, arith.OrIOp),
    "^": (None, arith.XOrIOp, arith.XOrIOp),
    "<<": (None, arith.ShLIOp, arith.ShLIOp),
    ">>": (None, arith.ShRSIOp, arith.ShRUIOp),
}
_RIGHT_IDENTITY = {"+": 0, "-": 0, "*": 1, "/": 1, "<<": 0, ">>": 0}


@dataclass(frozen=True, eq=False)
class Element:
    """An SSA value and its dtype, which holds the signedness that arith's types do not."""

    builder: "ScalarBuilder"
    ssa: SSAValue
    dtype: DType
    known: Number | None = None
    """The value itself, if it is a constant."""

    def __add__(self, other: "Element | Number") -> "Element":
        return self.builder.binary("+", self, other)

    def __sub__(self, other: "Element | Number") -> "Element":
        return self.builder.binary("-", self, other)

    def __rsub__(self, other: Number) -> "Element":
        return self.builder.binary("-", other, self)

    def __mul__(self, other: "Element | Number") -> "Element":
        return self.builder.binary("*", self, other)

    def __truediv__(self, other: "Element | Number") -> "Element":
        """For integers, the quotient rounded toward zero."""
        return self.builder.binary("/", self, other)

    def __rtruediv__(self, other: Number) -> "Element":
        return self.builder.binary("/", other, self)

    def __mod__(self, other: "Element | Number") -> "Element":
        return self.builder.binary("%", self, other)

    def __and__(self, other: "Element | Number") -> "Element":
        return self.builder.binary("&", self, other)

    def __or__(self, other: "Element | Number") -> "Element":
        return self.builder.binary("|", self, other)

    def __xor__(self, other: "Element | Number") -> "Element":
        return self.builder.binary("^", self, other)

    def __lshift__(self, other: "Element | int") -> "Element":
        return self.builder.binary("<<", self, other)

    def __rshift__(self, other: "Element | int") -> "Element":
        return self.builder.binary(">>", self, other)

    def __lt__(self, other: "Element | Number") -> "Element":
        return self.builder.compare("lt", self, other)

    def __le__(self, other: "Element | Number") -> "Element":
        return self.builder.compare("le", self, other)

    def __gt__(self, other: "Element | Number") -> "Element":
        return self.builder.compare("gt", self, other)

    def __ge__(self, other: "Element | Number") -> "Element":
        return self.builder.compare("ge", self, other)

    def __neg__(self) -> "Element":
        return self.apply(arith.NegfOp) if self.dtype in FLOATS else 0 - self

    __radd__ = __add__
    __rmul__ = __mul__

    def apply(self, op: OpClass, *others: "Element") -> "Element":
        """Call an op whose result has this value's dtype, such as `math.exp`."""
        return self.builder.emit(op, [self, *others], self.dtype)

    def to(self, dtype: DType) -> "Element":
        return self.builder.cast(self, dtype)

    def read_as(self, dtype: DType) -> "Element":
        """The same bits as another dtype of the same width."""
        if signless_type(dtype) == signless_type(self.dtype):
            return Element(self.builder, self.ssa, dtype)
        return self.builder.emit(arith.BitcastOp, [self], dtype)


class ScalarBuilder:
    """Appends arith and math ops to a block."""

    def __init__(self, block: Block) -> None:
        self.block = block

    def wrap(self, ssa: SSAValue, dtype: DType | None = None) -> Element:
        """Adopt an SSA value. An integer counts as signed unless `dtype` says otherwise."""
        return Element(self, ssa, dtype_of(ssa) if dtype is None else dtype)

    def emit(
        self, op: OpClass, operands: Sequence[Element], dtype: DType, **properties: Attribute
    ) -> Element:
        """Append one op. Every other method goes through this one."""
        created = op.create(
            operands=[operand.ssa for operand in operands],
            result_types=[signless_type(dtype)],
            properties=properties,
        )
        self.block.add_op(created)
        return Element(self, created.results[0], dtype)

    def extent(self, dim: Dim) -> SSAValue:
        self.block.add_op(op := ExtentOp(dim))
        return op.result

    def constant(self, number: Number, dtype: DType) -> Element:
        """A size that varies is a constant of each call."""
        if isinstance(number, Expr):
            return self.emit(arith.IndexCastOp, [self.wrap(self.extent(number))], I64).to(dtype)
        type_ = signless_type(dtype)
        if isinstance(type_, IntegerType):
            attribute = IntegerAttr(number := int(number), type_)
        else:
            assert isinstance(type_, AnyFloat)
            with np.errstate(over="ignore"):
                attribute = FloatAttr(number := float(np.asarray(number).astype(dtype)), type_)
        return Element(
            self, self.emit(arith.ConstantOp, [], dtype, value=attribute).ssa, dtype, number
        )

    def binary(self, operator: str, lhs: Element | Number, rhs: Element | Number) -> Element:
        known = rhs.known if isinstance(rhs, Element) else rhs
        # Adding a float zero is no identity, since it turns -0.0 into 0.0.
        neutral = known is not None and known == _RIGHT_IDENTITY.get(operator)
        if neutral and isinstance(lhs, Element) and (operator != "+" or lhs.dtype not in FLOATS):
            return lhs
        lhs, rhs = self._values(lhs, rhs)
        op = _OPERATORS[operator][0 if lhs.dtype in FLOATS else 1 if lhs.dtype in SIGNED else 2]
        assert op is not None, f"{operator} is not defined for {lhs.dtype}"
        return self.emit(op, [lhs, rhs], lhs.dtype)

    def maximum(self, lhs: Element, rhs: Element | Number) -> Element:
        return self.binary("max", lhs, rhs)

    def minimum(self, lhs: Element, rhs: Element | Number) -> Element:
        return self.binary("min", lhs, rhs)

    def clamp(self, x: Element, low: Number, high: Number) -> Element:
        return self.minimum(self.maximum(x, low), high)

    def fma(self, a: Element | Number, b: Element | Number, c: Element | Number) -> Element:
        """`a * b + c` with one rounding."""
        first, *others = self._values(a, b, c)
        return first.apply(math.FmaOp, *others)

    def compare(self, predicate: str, lhs: Element, rhs: Element | Number) -> Element:
        """Compare by `eq`, `ne`, `lt`, `le`, `gt` or `ge`. Only `ne` holds for a NaN."""
        if lhs.dtype in FLOATS:
            op, names = arith.CmpfOp, arith.CMPF_COMPARISON_OPERATIONS
            prefix = "u" if predicate == "ne" else "o"
        else:
            op, names = arith.CmpiOp, arith.CMPI_COMPARISON_OPERATIONS
            prefix = "" if predicate in ("eq", "ne") else "s" if lhs.dtype in SIGNED else "u"
        code = IntegerAttr(names.index(prefix + predicate), i64)
        return self.emit(op, self._values(lhs, rhs), BOOL, predicate=code)

    def select(
        self, condition: Element, if_true: Element | Number, if_false: Element | Number
    ) -> Element:
        choices = self._values(if_true, if_false)
        return self.emit(arith.SelectOp, [condition, *choices], choices[0].dtype)

    def require(self, condition: Element, message: str) -> None:
        """Fail the call unless `condition` holds. The ops after it may still run."""
        self.block.add_op(cf.AssertOp(condition.ssa, message))

    def cast(self, x: Element, dtype: DType) -> Element:
        """Convert as C does."""
        source = x.dtype
        if source == dtype:
            return x
        if x.known is not None and source not in FLOATS and dtype == F32:
            return self.constant(x.known, dtype)
        if F32 not in (source, dtype) and {source, dtype} & {F16, BF16}:
            return x.to(F32).to(dtype)
        if dtype == BOOL:
            return self.compare("ne", x, 0)
        if source in FLOATS and dtype in FLOATS:
            widens = dtype.itemsize > source.itemsize
            return self.emit(arith.ExtFOp if widens else arith.TruncFOp, [x], dtype)
        if source in FLOATS:
            # PyTorch wraps what a narrow integer cannot hold.
            return self.emit(arith.FPToSIOp, [x], I32 if dtype == I32 else I64).to(dtype)
        if dtype in FLOATS:
            return self.emit(arith.SIToFPOp if source in SIGNED else arith.UIToFPOp, [x], dtype)
        if source == BOOL or dtype.itemsize > source.itemsize:
            return self.emit(arith.ExtSIOp if source in SIGNED else arith.ExtUIOp, [x], dtype)
        if dtype.itemsize < source.itemsize:
            return self.emit(arith.TruncIOp, [x], dtype)
        return x.read_as(dtype)

    def sigmoid_divisor(self, x: Element) -> Element:
        return 1 + (-x).apply(math.ExpOp)

    def round_to_grid(self, x: Element, zero_point: Element) -> Element:
        """Round half to even, add the zero point, and saturate. NaN gives the lowest value."""
        return self.snap_to_grid(x, zero_point).to(I32).to(zero_point.dtype)

    def snap_to_grid(self, x: Element, zero_point: Element) -> Element:
        """As `round_to_grid`, but the result stays a float."""
        low, high = (self.constant(end, x.dtype) for end in integer_range(zero_point.dtype))
        shifted = x.apply(math.RoundEvenOp) + zero_point.to(x.dtype)
        return shifted.apply(arith.MaxnumfOp, low).apply(arith.MinnumfOp, high)

    def _values(self, *operands: Element | Number) -> list[Element]:
        """Make constants of the numbers, in the dtype of the values beside them."""
        dtype = next(operand.dtype for operand in operands if isinstance(operand, Element))
        return [x if isinstance(x, Element) else self.constant(x, dtype) for x in operands]


@cache
def signless_type(dtype: DType) -> Attribute:
    """The type that arith uses for a dtype. 4-bit values are held in 8 bits."""
    type_ = element_type(storage_dtype(dtype))
    return IntegerType(type_.bitwidth) if isinstance(type_, IntegerType) else type_
