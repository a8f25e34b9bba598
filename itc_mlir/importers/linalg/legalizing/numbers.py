"""The integers that follow from the inputs' shapes, as symbolic sizes. A truth is 0 or 1."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from itertools import product
from math import prod

import numpy as np
from xdsl.dialects import affine, arith, tensor
from xdsl.dialects.builtin import IndexType, IntegerAttr, i1, i32, i64
from xdsl.dialects.linalg.ops import IndexOp
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineBinaryOpExpr, AffineBinaryOpKind, AffineExpr

from itc_mlir.dialects import itc
from itc_mlir.dialects.structured import StructuredOp
from itc_mlir.dialects.structured.nests import extents_given
from itc_mlir.dialects.types import Shape, dtype_of, element_of
from itc_mlir.dialects.upstream import IndexCastUIOp
from itc_mlir.importers.linalg.legalizing.editing import sizes_of
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import Dim, greatest, highest, is_fixed, least, lowest
from itc_mlir.support.sizes.expressions import terms_of
from itc_mlir.transforms.values import readers

_MOST_ELEMENTS = 64
"""Of a tensor that may hold a shape."""
_LONGEST_TEXT, _MOST_I32 = 1000, 2**31 - 1
_LARGEST_FACTORS = {i1: 1, i32: 1 << 10, i64: 1 << 24, IndexType(): 1 << 24}
"""With larger ones, a size that varies might wrap around."""
_RESHAPES = (tensor.CastOp, tensor.CollapseShapeOp, tensor.ExpandShapeOp, tensor.ReshapeOp)


def _is_met(margin: Dim) -> Dim:
    return least(greatest(margin + 1, 0), 1)


def _toward_zero(a: Dim, b: Dim) -> Dim:
    return a // b if a % b == 0 else greatest(a, 0) // b - greatest(-a, 0) // b


_SIGNED: dict[type[Operation], Callable[..., Dim]] = {
    arith.AddiOp: lambda a, b: a + b,
    arith.SubiOp: lambda a, b: a - b,
    arith.MuliOp: lambda a, b: a * b,
    arith.MaxSIOp: greatest,
    arith.MinSIOp: least,
    **dict.fromkeys((arith.IndexCastOp, arith.ExtSIOp, arith.TruncIOp), lambda a: a),
}
_BY_POSITIVE: dict[type[Operation], Callable[..., Dim]] = {
    arith.FloorDivSIOp: lambda a, b: a // b,
    arith.CeilDivSIOp: lambda a, b: (a + b - 1) // b,
    arith.DivSIOp: _toward_zero,
    arith.RemSIOp: lambda a, b: a - _toward_zero(a, b) * b,
}
_UNSIGNED: dict[type[Operation], type[Operation]] = {
    arith.CeilDivUIOp: arith.CeilDivSIOp,
    arith.DivUIOp: arith.FloorDivSIOp,
    arith.RemUIOp: arith.RemSIOp,
    arith.MaxUIOp: arith.MaxSIOp,
    arith.MinUIOp: arith.MinSIOp,
    **dict.fromkeys((arith.ExtUIOp, IndexCastUIOp), arith.ExtSIOp),
}
"""What each does to numbers that are not negative."""
_ON_TRUTHS: dict[type[Operation], Callable[..., Dim]] = {
    arith.AndIOp: least,
    arith.OrIOp: greatest,
    arith.XOrIOp: lambda a, b: greatest(a, b) - least(a, b),
    **dict.fromkeys((arith.ExtUIOp, IndexCastUIOp), lambda a: a),
}
_AFFINE = {
    AffineBinaryOpKind.Add: _SIGNED[arith.AddiOp],
    AffineBinaryOpKind.Mul: _SIGNED[arith.MuliOp],
    AffineBinaryOpKind.FloorDiv: _BY_POSITIVE[arith.FloorDivSIOp],
    AffineBinaryOpKind.CeilDiv: _BY_POSITIVE[arith.CeilDivSIOp],
    AffineBinaryOpKind.Mod: lambda a, b: a % b,
}


class Numbers:
    def __init__(
        self, shape_of: Callable[[SSAValue], Shape], respell: Callable[[Dim], Dim]
    ) -> None:
        """`respell` gives the shortest known spelling of a size."""
        self._shape_of, self._respell = shape_of, respell
        self.scalars = dict[SSAValue, Dim]()
        self.elements = dict[SSAValue, Sequence[Dim | None]]()
        """Of small tensors, in row-major order."""
        self.differences = dict[SSAValue, Dim]()
        """For a test of equality, what is 0 where it holds."""
        self.assumed = list[Dim]()
        """What must not be negative, for these numbers to be what the ops compute."""
        self._margins = dict[SSAValue, Dim]()

    def follow(self, op: Operation, may_assume: bool = False) -> None:
        """Note what is known of the op's result."""
        if len(op.results) != 1 or element_of(result := op.results[0]) not in _LARGEST_FACTORS:
            return
        # A size that grows past the limits is left for the run to compute.
        with suppress(UnsupportedError):
            if result.type != element_of(result):
                self._follow_tensor(op, result)
            elif (number := self._scalar(op, may_assume)) is not None and _fits(number, result):
                self.scalars[result] = self._respell(number)
                if result.type == i32:
                    self.assumed += _MOST_I32 - number, number + _MOST_I32 + 1

    def choice(self, condition: SSAValue, x: Dim, y: Dim) -> Dim | None:
        if x == y or condition not in self.scalars:
            return x if x == y else None
        margin = self._margins.get(condition)
        if margin is not None and x - y - margin in (0, 1):
            return greatest(x, y)
        if margin is not None and y - x - margin in (0, 1):
            return least(x, y)
        return y + (x - y) * self.scalars[condition]

    def _scalar(self, op: Operation, may_assume: bool) -> Dim | None:
        known = [self.scalars[x] for x in op.operands if x in self.scalars]
        match op:
            case arith.ConstantOp(value=IntegerAttr() as number):
                return number.value.data & 1 if op.result.type == i1 else number.value.data
            case itc.ExtentOp():
                return op.dim
            case tensor.DimOp() if known and is_fixed(*known):
                return dict(enumerate(self._shape_of(op.source))).get(known[0])
            case tensor.ExtractOp() if len(known) == len(op.indices):
                return self._element(op.tensor, known)
            case arith.SelectOp() if self.scalars.get(op.cond) in (0, 1):
                return self.scalars.get(op.lhs if self.scalars[op.cond] else op.rhs)
            case _ if len(known) < len(op.operands) or not known:
                return None
            case arith.SelectOp():
                return self.choice(op.cond, *known[1:])
            case affine.ApplyOp():
                return _affine(op.map.data.results[0], known, op.map.data.num_dims)
            case affine.MinOp():
                choices = (_affine(x, known, op.map.data.num_dims) for x in op.map.data.results)
                return reduce(least, choices)
            case arith.CmpiOp():
                return self._comparison(op, *known)
        if op.operands[0].type == i1 or op.results[0].type == i1:
            return _ON_TRUTHS[type(op)](*known) if type(op) in _ON_TRUTHS else None
        if type(op) in _UNSIGNED and min(map(lowest, known)) < 0:
            # A negative extent that is divided as an unsigned number gives no size of a tensor.
            is_guarded = any(isinstance(x, arith.SelectOp) for x in readers(op.results[0]))
            is_extent = isinstance(op, arith.DivUIOp) and highest(known[0]) >= 0 and not is_guarded
            if not (may_assume and is_extent and op.results[0].type != i32):
                return None
            self.assumed.append(known[0])
        kind = _UNSIGNED.get(type(op), type(op))
        if kind in _BY_POSITIVE:
            return _BY_POSITIVE[kind](*known) if lowest(known[1]) > 0 else None
        return _SIGNED[kind](*known) if kind in _SIGNED else None

    def _comparison(self, op: arith.CmpiOp, a: Dim, b: Dim) -> Dim | None:
        name = arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data]
        if name in ("eq", "ne"):
            equal = least(_is_met(a - b), _is_met(b - a))
            self.differences.update({op.result: a - b} if name == "eq" else {})
            return equal if name == "eq" else 1 - equal
        if op.lhs.type == i1 or (name[0] == "u" and min(lowest(a), lowest(b)) < 0):
            return None
        margin = self._margins[op.result] = (a - b if name[1] == "g" else b - a) - (name[2] == "t")
        return _is_met(margin)

    def _follow_tensor(self, op: Operation, result: SSAValue) -> None:
        shape = self._shape_of(result)
        if not is_fixed(*shape) or prod(shape) > _MOST_ELEMENTS:
            return
        if (array := itc.constant_value(result)) is not None:
            self.elements[result] = array.astype(np.int64).ravel().tolist()
        elif isinstance(op, tensor.FromElementsOp):
            self.elements[result] = [*map(self.scalars.get, op.elements)]
        elif isinstance(op, _RESHAPES):
            self.elements[result] = self._all_of(op.operands[0], prod(shape))
        elif isinstance(op, tensor.ConcatOp) and len(shape) == 1:
            self.elements[result] = [x for part in op.inputs for x in self._all_of(part)]
        elif isinstance(op, tensor.ExtractSliceOp | tensor.InsertSliceOp):
            self._follow_slice(op)
        elif isinstance(op, StructuredOp):
            self._follow_nest(op, result)

    def _all_of(self, value: SSAValue, count: int | None = None) -> Sequence[Dim | None]:
        return self.elements.get(value, [None] * (count or prod(self._shape_of(value))))

    def _place(self, value: SSAValue, index: Sequence[Dim | None]) -> int | None:
        place, shape = 0, self._shape_of(value)
        for position, extent in zip(index, shape, strict=True):
            if not isinstance(position, int) or not is_fixed(extent) or not 0 <= position < extent:
                return None
            place = place * extent + position
        return place

    def _element(self, value: SSAValue, index: Sequence[Dim | None]) -> Dim | None:
        place = self._place(value, index) if value in self.elements else None
        return self.scalars.get(value) if place is None else self.elements[value][place]

    def _follow_slice(self, op: tensor.ExtractSliceOp | tensor.InsertSliceOp) -> None:
        rows = (
            (op.static_offsets, op.offsets),
            (op.static_sizes, op.sizes),
            (op.static_strides, op.strides),
        )
        starts, counts, steps = ([self.scalars.get(x, x) for x in sizes_of(*row)] for row in rows)  # pyright: ignore
        if not all(isinstance(x, int) for x in (*starts, *counts, *steps)):
            return
        axes = (
            [a + n * by for n in range(count)]
            for a, count, by in zip(starts, counts, steps, strict=True)
        )  # pyright: ignore
        if isinstance(op, tensor.ExtractSliceOp):
            self.elements[op.result] = [self._element(op.source, at) for at in product(*axes)]
            return
        whole = dict(enumerate(self._all_of(op.dest)))
        places = (self._place(op.dest, at) for at in product(*axes))
        written = dict(zip(places, self._all_of(op.source), strict=False))
        self.elements[op.result] = [written.get(place, old) for place, old in whole.items()]

    def _follow_nest(self, op: StructuredOp, result: SSAValue) -> None:
        """Run the body at each point."""
        shapes = [*map(self._shape_of, op.operands)]
        if not all(is_fixed(*shape) and prod(shape) <= _MOST_ELEMENTS for shape in shapes):
            return
        extents, maps = extents_given(op, shapes), op.get_indexing_maps()
        if prod(extents) > _MOST_ELEMENTS:
            return
        *ops, terminator = op.body.ops
        totals = [*self._all_of(op.outputs[0])]
        for point in product(*map(range, extents)):
            body = Numbers(self._shape_of, self._respell)
            body.scalars, body.elements = {**self.scalars}, self.elements
            places = [map_.data.eval(point, []) for map_ in maps]
            if (place := self._place(result, places[-1])) is None:
                return
            read = [*map(self._element, op.inputs, places), totals[place]]
            pairs = zip(op.body.block.args, read, strict=True)
            body.scalars.update({value: x for value, x in pairs if x is not None})
            for inner in ops:
                if isinstance(inner, IndexOp):
                    body.scalars[inner.result] = point[inner.dim.value.data]
                elif not inner.regions and not isinstance(inner, tensor.DimOp):
                    body.follow(inner)
            totals[place] = body.scalars.get(terminator.operands[0])
        self.elements[result] = totals


def _fits(number: Dim, value: SSAValue) -> bool:
    if is_fixed(number) and value.type != i1:
        limits = np.iinfo(dtype_of(value))
        return limits.min <= number <= limits.max
    largest = max(map(abs, terms_of(number).values()), default=0)
    return len(str(number)) <= _LONGEST_TEXT and largest <= _LARGEST_FACTORS[value.type]


def _affine(expression: AffineExpr, operands: Sequence[Dim], dims: int) -> Dim:
    if not isinstance(expression, AffineBinaryOpExpr):
        return expression.eval(operands[:dims], operands[dims:])
    a, b = (_affine(side, operands, dims) for side in (expression.lhs, expression.rhs))
    if expression.kind not in (AffineBinaryOpKind.Add, AffineBinaryOpKind.Mul) and lowest(b) < 1:
        raise UnsupportedError("its divisor may not be positive")
    return _AFFINE[expression.kind](a, b)
