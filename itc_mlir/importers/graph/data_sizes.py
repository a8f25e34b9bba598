"""What is known, while a graph is built, about the sizes that the data decides."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import ceil, prod
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, U8, dtype_of, shape_of
from itc_mlir.support.sizes import (
    Axes,
    Dim,
    NeedsFixedSize,
    greatest,
    least,
    lowest,
    symbols_in,
)

_DEEPEST_SEARCH = 12
_KEEPS_THE_RANGE = (
    itc.BroadcastOp
    | itc.CastOp
    | itc.CeilOp
    | itc.CheckIndexOp
    | itc.FloorOp
    | itc.GatherOp
    | itc.ReshapeOp
    | itc.RoundOp
    | itc.SliceOp
    | itc.TransposeOp
)


@dataclass
class DataSizes:
    bounds: dict[str, Dim] = field(default_factory=dict)
    """Each size's upper bound. Names are unique in the whole graph."""
    checked: list[Dim] = field(default_factory=list)
    """Margins that a run has found not to be negative, by the time that it gets here."""
    known: dict[Hashable, Any] = field(default_factory=dict)
    """PyTorch's symbols as ours, and the positions that each mask selects."""
    is_in_branch: bool = False
    """Whether some calls do not get here, so that what an op needs must not bind them all."""

    def inner(self) -> DataSizes:
        """For a branch or a loop. What it learns does not hold outside it."""
        return DataSizes(self.bounds, [*self.checked], {**self.known}, self.is_in_branch)

    def largest(self, dim: Dim) -> Dim:
        return Axes(bounds=self.bounds).largest(dim)

    def proves(self, margin: Dim) -> bool:
        """Whether it cannot be negative."""
        candidates = (margin, -self.largest(-margin), *(margin - x for x in self.checked))
        return any(lowest(candidate) >= 0 for candidate in candidates)

    def decide(self, margin: Dim) -> bool:
        """No example can stand for all data, so only a proof answers."""
        if not (holds := self.proves(margin)) and not self.proves(-margin - 1):
            raise NeedsFixedSize(symbols_in(margin))
        return holds

    def least(self, a: Dim, b: Dim) -> Dim:
        return a if self.proves(b - a) else b if self.proves(a - b) else least(a, b)

    def greatest(self, a: Dim, b: Dim) -> Dim:
        return a if self.proves(a - b) else b if self.proves(b - a) else greatest(a, b)


def upper_bound(value: SSAValue, depth: int = _DEEPEST_SEARCH) -> Dim | None:
    """What no element exceeds, if the ops show it. A run checks the size that rests on this."""
    op, dtype = value.owner, dtype_of(value)
    if isinstance(op, itc.ConstantOp) and (array := itc.constant_value(value)) is not None:
        largest = float(np.max(array, initial=0))
        return ceil(largest) if np.isfinite(largest) else None
    if dtype in (BOOL, U8):
        return 1 if dtype == BOOL else 255
    if not isinstance(op, itc.ItcOp) or not depth:
        return None
    bounds: list[Any] = [upper_bound(operand, depth - 1) for operand in op.operands[:3]]
    match op, bounds:
        case itc.ArangeOp(), _:
            return op.first + prod(shape_of(value)) - 1
        case itc.ArgReduceOp(), _:
            return shape_of(op.input)[op.axis.value.data] - 1
        case itc.ClampOp(), _ if op.high is not None:
            return ceil(op.high.value.data)
        case itc.MinimumOp(), [a, b]:
            return b if a is None else a if b is None else least(a, b)
        case itc.ReduceOp(), [a] if a is not None and op.kind.data != "prod":
            summed = op.axes.get_values() if op.kind.data == "sum" else ()
            return greatest(a, 0) * prod(shape_of(op.input)[axis] for axis in summed)
        case (itc.MaximumOp(), [a, b]) | (itc.WhereOp(), [_, a, b]) if None not in (a, b):
            return greatest(a, b)
        case itc.AddOp() | itc.MulOp(), [a, b] if None not in (a, b):
            return a + b if isinstance(op, itc.AddOp) else a * b
    return bounds[0] if isinstance(op, _KEEPS_THE_RANGE) else None
