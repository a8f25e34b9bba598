"""Tensors that count along their axes, from which models build masks and indices.

At fixed sizes these fold into constants. Where sizes vary, rules reason about them instead.
"""

from dataclasses import dataclass

from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import I64, Shape, dtype_of, shape_of
from itc_mlir.support.sizes import Dim
from itc_mlir.transforms.values import uniform_value, with_rank

_DEEPEST = 12


@dataclass(frozen=True)
class Positions:
    """Each element is `first`, plus its index along each axis times that axis's step."""

    shape: Shape
    steps: tuple[int, ...]
    first: Dim

    @property
    def low(self) -> Dim:
        return self.first + sum(
            (n - 1) * min(s, 0) for n, s in zip(self.shape, self.steps, strict=True)
        )

    @property
    def high(self) -> Dim:
        return self.first + sum(
            (n - 1) * max(s, 0) for n, s in zip(self.shape, self.steps, strict=True)
        )

    def plus(self, other: "Positions", sign: int, shape: Shape) -> "Positions":
        own, others = self._steps_in(shape), other._steps_in(shape)
        steps = tuple(a + sign * b for a, b in zip(own, others, strict=True))
        return Positions(shape, steps, self.first + sign * other.first)

    def _steps_in(self, shape: Shape) -> list[int]:
        pairs = zip(
            with_rank(self.shape, len(shape)), with_rank(self.steps, len(shape)), strict=True
        )
        return [0 if extent == 1 else step for extent, step in pairs]


def positions_in(value: SSAValue, depth: int = _DEEPEST) -> Positions | None:
    op, shape = value.owner, shape_of(value)
    if dtype_of(value) != I64 or not depth or not isinstance(op, itc.ItcOp):
        return None
    zeros = Positions(shape, (0,) * len(shape), 0)
    if isinstance(op, itc.ArangeOp):
        return Positions(shape, (1,) * len(shape), op.first)
    if (number := uniform_value(value)) is not None:
        return Positions(shape, zeros.steps, int(number))
    if not isinstance(op, itc.AddOp | itc.SubOp | itc.BroadcastOp | itc.ReshapeOp):
        return None
    match op, [positions_in(operand, depth - 1) for operand in op.operands]:
        case _, [Positions() as a, Positions() as b]:
            return a.plus(b, 1 if isinstance(op, itc.AddOp) else -1, shape)
        case itc.BroadcastOp(), [Positions() as source]:
            return zeros.plus(source, 1, shape)
        case itc.ReshapeOp(), [Positions() as source]:
            long = [(n, step) for n, step in zip(source.shape, source.steps, strict=True) if n != 1]
            if [n for n, _ in long] == [n for n in shape if n != 1]:
                return Positions(
                    shape, tuple(0 if n == 1 else long.pop(0)[1] for n in shape), source.first
                )
    return None


def margin_of(value: SSAValue) -> Positions | None:
    """For a comparison of positions, what is not negative exactly where it holds."""
    op = value.owner
    if not isinstance(op, itc.CompareOp) or (predicate := op.predicate.data) in ("eq", "ne"):
        return None
    larger, smaller = map(positions_in, op.operands[:: 1 if predicate in ("ge", "gt") else -1])
    if larger is None or smaller is None:
        return None
    gap = larger.plus(smaller, -1, shape_of(value))
    return Positions(gap.shape, gap.steps, gap.first - (predicate in ("gt", "lt")))
