"""Scalar arithmetic widened to vectors: an operand without lanes is repeated across them."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, reduce
from math import isnan

import numpy as np
from xdsl.dialects import arith, math, vector
from xdsl.dialects.builtin import (
    BytesAttr,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    IndexType,
    StringAttr,
    VectorType,
    i64,
)
from xdsl.dialects.utils import FastMathFlag
from xdsl.ir import Attribute, Block, SSAValue

from itc_mlir.dialects import kernel
from itc_mlir.dialects.dims import DimsAttr, ExtentOp
from itc_mlir.dialects.types import (
    BF16,
    F32,
    F64,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    DType,
    integer_range,
)
from itc_mlir.dialects.upstream import RemfOp
from itc_mlir.lowering.kernels.builder import approximations, wide_approximations
from itc_mlir.lowering.scalar import Element, ScalarBuilder, signless_type
from itc_mlir.lowering.scalar.builder import Number, OpClass
from itc_mlir.support.sizes import Dim, Expr
from itc_mlir.support.targets import Target

_SCALAR_ONLY = {
    *(arith.CmpfOp, arith.CmpiOp, arith.SelectOp, arith.BitcastOp),
    *(arith.ExtSIOp, arith.ExtUIOp, arith.TruncIOp, arith.ExtFOp, arith.TruncFOp),
    *(arith.SIToFPOp, arith.UIToFPOp, arith.FPToSIOp, arith.FPToUIOp),
}
_APPROXIMATIONS: dict[tuple[OpClass, DType], Callable[..., Element]] = {
    (math.ExpOp, F32): approximations.exp,
    (math.ErfOp, F32): approximations.erf,
    (math.TanhOp, F32): approximations.tanh,
    (math.LogOp, F32): wide_approximations.log,
    (math.Log1pOp, F32): wide_approximations.log1p,
    (math.ExpM1Op, F32): approximations.expm1,
    (math.SinOp, F32): wide_approximations.sin,
    (math.CosOp, F32): wide_approximations.cos,
    (math.Atan2Op, F32): wide_approximations.atan2,
    (RemfOp, F32): wide_approximations.fmod,
    (math.ExpOp, F64): wide_approximations.exp,
    (math.LogOp, F64): wide_approximations.log,
}
_CONTRACT = arith.FastMathFlagsAttr([FastMathFlag.ALLOW_CONTRACT])
_INDEX = IndexType()


def lanes_of(value: Element) -> int:
    """The number of lanes, or 0 for a scalar."""
    type_ = value.ssa.type
    return type_.shape.data[0].data if isinstance(type_, VectorType) else 0


@cache
def value_type(dtype: DType, lanes: int) -> Attribute:
    return VectorType(signless_type(dtype), [lanes]) if lanes else signless_type(dtype)


class VectorBuilder(ScalarBuilder):
    """Builds vector code for a target, and never emits the same pure op twice in one scope."""

    def __init__(self, block: Block, target: Target) -> None:
        super().__init__(block)
        self.target = target
        self.contract = False
        """Whether a multiply and an add may share one rounding."""
        self._entry = block
        self._constants: dict[tuple[str, DType], Element] = {}
        self._emitted: dict[Hashable, SSAValue] = {}
        self._open = {block}
        """The blocks whose values are in scope."""

    def pure(
        self, op: OpClass, operands: Sequence[SSAValue], type_: Attribute, **properties: Attribute
    ) -> SSAValue:
        """The result of an op without effects. One without operands goes to the kernel's top."""
        key = (op, *operands, id(type_), *properties.values())
        if (result := self._emitted.get(key)) is not None and result.owner.parent in self._open:
            return result
        created = op.create(operands=operands, result_types=[type_], properties=properties)
        if operands or self._entry.first_op is None:
            (self.block if operands else self._entry).add_op(created)
        else:
            self._entry.insert_op_before(created, self._entry.first_op)
        result = self._emitted[key] = created.results[0]
        return result

    def emit(
        self, op: OpClass, operands: Sequence[Element], dtype: DType, **properties: Attribute
    ) -> Element:
        if (expanded := self._expand(op, operands, dtype)) is not None:
            return expanded
        lanes = max(map(lanes_of, operands), default=0)
        if self.contract and op in (arith.AddfOp, arith.SubfOp, arith.MulfOp):
            properties["fastmath"] = _CONTRACT
        if lanes and op in _SCALAR_ONLY:
            properties.pop("fastmath", None)
            properties.pop("overflowFlags", None)
            op, properties["function"] = kernel.LanewiseOp, StringAttr(op.name)
        widened = [self.broadcast(operand, lanes).ssa for operand in operands]
        return Element(self, self.pure(op, widened, value_type(dtype, lanes), **properties), dtype)

    def extent(self, dim: Dim) -> SSAValue:
        return self.pure(ExtentOp, [], _INDEX, size=DimsAttr((dim,)))

    def constant(self, number: Number, dtype: DType) -> Element:
        if isinstance(number, Expr):
            return super().constant(number, dtype)
        # The text tells 0.0 from -0.0, and lets NaN find itself.
        key = (repr(number), dtype)
        if key not in self._constants:
            self._constants[key] = super().constant(number, dtype)
        return self._constants[key]

    def broadcast(self, x: Element, lanes: int) -> Element:
        if lanes_of(x) == lanes:
            return x
        repeated = self.pure(vector.BroadcastOp, [x.ssa], value_type(x.dtype, lanes))
        return Element(self, repeated, x.dtype, x.known)

    def splat(self, number: Number, dtype: DType, lanes: int) -> Element:
        return self.broadcast(self.constant(number, dtype), lanes)

    def lane_numbers(self, lanes: int) -> Element:
        type_ = value_type(I64, lanes)
        numbers = BytesAttr(np.arange(lanes, dtype=I64).tobytes())
        value = DenseIntOrFPElementsAttr(type_, numbers)  # pyright: ignore[reportArgumentType]
        return Element(self, self.pure(arith.ConstantOp, [], type_, value=value), I64)

    def shuffle(self, first: Element, second: Element, picks: Sequence[int]) -> Element:
        """The lanes that `picks` names, counting through `first` and then `second`."""
        mask, type_ = DenseArrayBase.from_list(i64, picks), value_type(first.dtype, len(picks))
        shuffled = self.pure(vector.ShuffleOp, [first.ssa, second.ssa], type_, mask=mask)
        return Element(self, shuffled, first.dtype)

    def take(self, x: Element, count: int, start: int = 0) -> Element:
        return x if count == lanes_of(x) else self.shuffle(x, x, range(start, start + count))

    def padded(self, x: Element, lanes: int) -> Element:
        """A short vector with zeros after it. A scalar stays one."""
        own = lanes_of(x)
        if own in (0, lanes):
            return x
        return self.shuffle(x, self.splat(0, x.dtype, own), [min(n, own) for n in range(lanes)])

    def concat(self, parts: Sequence[Element]) -> Element:
        if len(parts) == 1:
            return parts[0]
        half = (len(parts) + 1) // 2
        first, second = self.concat(parts[:half]), self.concat(parts[half:])
        return self.shuffle(first, second, range(lanes_of(first) + lanes_of(second)))

    def lane(self, x: Element, position: int) -> Element:
        place = DenseArrayBase.from_list(i64, [position])
        scalar = self.pure(vector.ExtractOp, [x.ssa], signless_type(x.dtype), static_position=place)
        return Element(self, scalar, x.dtype)

    def reinterpret(self, x: Element, dtype: DType) -> Element:
        """A vector's bytes as lanes of another width."""
        if x.dtype.itemsize == dtype.itemsize:
            return x.read_as(dtype)
        lanes = lanes_of(x) * x.dtype.itemsize // dtype.itemsize
        return Element(self, self.pure(vector.BitcastOp, [x.ssa], value_type(dtype, lanes)), dtype)

    def across_lanes(self, x: Element, combine: Callable[[Element, Element], Element]) -> Element:
        """Reduce a vector to a scalar, by halves."""
        strays: list[Element] = []
        while (lanes := lanes_of(x)) > 1:
            if lanes % 2:
                strays.append(self.lane(x, lanes - 1))
            x = combine(self.take(x, lanes // 2), self.take(x, lanes // 2, lanes // 2))
        return reduce(combine, strays, self.lane(x, 0) if lanes else x)

    def transposed(self, rows: Sequence[Element]) -> list[Element]:
        """Transpose a square of vectors whose number is a power of two."""
        rows, count = [*rows], len(rows)
        for gap in (1 << bit for bit in range(count.bit_length() - 1)):
            # Exchange one bit of the row's number with that of the lane's.
            low = [count + lane - gap if lane & gap else lane for lane in range(count)]
            high = [pick + gap for pick in low]
            for top in (row for row in range(count) if not row & gap):
                pair = rows[top], rows[top + gap]
                rows[top], rows[top + gap] = (self.shuffle(*pair, picks) for picks in (low, high))
        return rows

    def dot(self, kind: str, total: Element, lhs: Element, rhs: Element) -> Element:
        """A `kernel.dot` of `i32` vectors."""
        return self.emit(kernel.DotOp, [total, lhs, rhs], I32, kind=StringAttr(kind))

    def pin(self, x: Element) -> Element:
        """Keep LLVM from working ahead of `x` until a register tile spills, as it does on x86."""
        if self.target.architecture == "aarch64":
            return x
        return self.emit(kernel.PinOp, [x], x.dtype)

    def larger(self, a: Element, b: Element) -> Element:
        """The maximum in one instruction. If either is NaN it gives `b`."""
        return self.select(a > b, a, b)

    def require(self, condition: Element, message: str) -> None:
        super().require(self.across_lanes(condition, Element.__and__), message)

    def sigmoid_divisor(self, x: Element) -> Element:
        return approximations.sigmoid_divisor(x) if x.dtype == F32 else super().sigmoid_divisor(x)

    def round_to_grid(self, x: Element, zero_point: Element, fits_i32: bool = False) -> Element:
        if not lanes_of(x) or x.dtype != F32:
            return super().round_to_grid(x, zero_point)
        low, high = integer_range(zero_point.dtype)
        # Only a value too high for i32 converts to the wrong end.
        rounded = self.emit(kernel.RoundOp, [x if fits_i32 else self.minimum(x, high - low)], I32)
        if zero_point.known != 0:
            rounded = self.maximum(rounded, low - high) + zero_point.to(I32)
        if zero_point.dtype == U8:
            return self.emit(kernel.SaturateOp, [rounded], U8)
        return self.clamp(rounded, low, high).to(zero_point.dtype)

    def snap_to_grid(self, x: Element, zero_point: Element) -> Element:
        # Against +0.0, LLVM takes a comparison and a mask for the maximum.
        low, high = (self.constant(end or -0.0, x.dtype) for end in integer_range(zero_point.dtype))
        rounded = x.apply(math.RoundEvenOp)
        shifted = rounded if zero_point.known == 0 else rounded + zero_point.to(x.dtype)
        return self.minimum(self.larger(shifted, low), high)

    def _expand(self, op: OpClass, operands: Sequence[Element], dtype: DType) -> Element | None:
        """Spell out an op for which LLVM's own code is slow or calls a library."""
        if approximation := _APPROXIMATIONS.get((op, dtype)):
            return approximation(*operands)
        if op is arith.MaximumfOp or op is arith.MinimumfOp:
            x, bound = operands
            picked = self.select(bound > x if op is arith.MaximumfOp else bound < x, bound, x)
            if bound.known is not None and not isnan(bound.known):
                return picked
            return self.select(self.compare("ne", bound, bound), bound, picked)
        if op is arith.ExtFOp and operands[0].dtype == BF16:
            return (operands[0].read_as(U16).to(U32) << 16).read_as(F32).to(dtype)
        if op is arith.TruncFOp and dtype == BF16:
            x = operands[0].to(F32)
            bits = x.read_as(U32)
            nearest_even = (bits + ((bits >> 16 & 1) + 0x7FFF)) >> 16
            quiet_nan = 0x7FC0
            return (
                self.select(self.compare("ne", x, x), quiet_nan, nearest_even).to(I16).read_as(BF16)
            )
        return None
