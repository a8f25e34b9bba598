"""Follows the axes of a tensor through ops, for as long as no op mixes the entries along them."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import Shape, shape_of
from itc_mlir.support.sizes import Dim


class Run(NamedTuple):
    """An axis of some reshape of a tensor, so that no other reshape changes it."""

    outer: Dim
    """The product of the extents before it."""
    extent: Dim

    def place_in(self, shape: Shape) -> tuple[int, Dim] | None:
        """The axis that holds it, and the product of the extents before it within that axis."""
        for axis, extent in enumerate(shape):
            before = prod(shape[:axis])
            if _divides(before, self.outer):
                within = self.outer // before
                if _divides(within * self.extent, extent):
                    return axis, within
        return None


Runs = Mapping[int, Run]
"""For each axis of an earlier tensor that is still independent, where it lies now."""


def own_runs(value: SSAValue) -> Runs:
    shape = shape_of(value)
    return {axis: Run(prod(shape[:axis]), n) for axis, n in enumerate(shape) if n != 1}


def common_runs(one: Runs, other: Runs) -> Runs:
    return {axis: run for axis, run in one.items() if other.get(axis) == run}


def runs_after(op: Operation, operand: SSAValue, result: SSAValue, runs: Runs) -> Runs:
    """Those along which an entry of the result depends only on that entry of the operand."""
    if isinstance(op, itc.ReshapeOp):
        return runs
    if not runs or not isinstance(op, itc.ItcOp) or op.regions:
        return {}
    before, after, moved = shape_of(operand), shape_of(result), dict[int, Run]()
    first, *others = (_kept_axes(op, n) for n, x in enumerate(op.operands) if x is operand)
    for origin, run in runs.items():
        if (place := run.place_in(before)) and (axis := first.get(place[0])) is not None:
            is_agreed = all(other.get(place[0]) == axis for other in others)
            if is_agreed and before[place[0]] == after[axis]:
                moved[origin] = Run(prod(after[:axis]) * place[1], run.extent)
    return moved


def _kept_axes(op: Operation, position: int) -> Mapping[int, int]:
    """From the operand's axes to the result's. One whose extent changes may be among them."""
    rank = len(shape_of(op.operands[position]))
    added = len(shape_of(op.results[0])) - rank

    def but(mixed: Iterable[int] = ()) -> dict[int, int]:
        return {axis: axis + added for axis in {*range(rank)}.difference(mixed)}

    match op, position:
        case itc.ElementwiseOp() | itc.BroadcastOp(), _:
            return but()
        case itc.ConcatOp(axis=axis), _:
            return but([axis.value.data])
        case itc.MatmulOp(), _:
            return but([rank - 1 - position])
        case itc.AttentionOp(), _:
            return {0: 0} if rank == 4 else {}
        case itc.RecurrentOp(), 0:
            return {1: 1}
        case itc.RecurrentOp(), 1:
            return {0: 1}
        case itc.GatherOp(axis=axis), 1:
            return {n: n + axis.value.data for n in range(rank)}
        case itc.GatherOp(axis=axis), 0:
            return {n: n for n in range(axis.value.data)} | but(range(axis.value.data + 1))
        case itc.TransposeOp(permutation=order), 0:
            return {source: axis for axis, source in enumerate(order.get_values())}
        case itc.SliceOp(step=step), 0:
            return but(axis for axis, n in enumerate(step.get_values() if step else ()) if n != 1)
        case itc.PadOp(before=before, after=after), 0:
            return but(axis for axis in range(rank) if (before[axis], after[axis]) != (0, 0))
        case itc.ReduceOp(), 0:
            return but()
        case (itc.ArgReduceOp(axis=axis) | itc.ScanOp(axis=axis) | itc.SoftmaxOp(axis=axis), 0):
            return but([axis.value.data])
        case itc.ConvOp() | itc.PoolOp() | itc.AdaptiveAvgPoolOp() | itc.BatchNormOp(), 0:
            return {0: 0}
        case itc.GroupwiseOp(along=axis), 0:
            return but([axis])
        case itc.GroupedLinearOp(), 0 | 1:
            return but([rank - 1])
        case itc.RotaryOp(), 1 | 2:
            return but()
        case _, 0 if isinstance(op, _ALONG_LAST_AXIS):
            return but([rank - 1])
        case _:
            return {}


_ALONG_LAST_AXIS = itc.LinearOp | itc.RowNormOp | itc.L2NormOp | itc.RotaryOp | itc.SortOp


def _divides(factor: Dim, product: Dim) -> bool:
    return factor != 0 and product // factor * factor == product
