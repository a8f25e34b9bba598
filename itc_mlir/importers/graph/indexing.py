"""Reads and writes at run-time indices, flattened onto one axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, I64, U8, Shape
from itc_mlir.importers.graph.control import conformed, counted
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Operand, Value, concat
from itc_mlir.support.sizes import Dim, depends_on_data, greatest, is_fixed, lowest
from itc_mlir.transforms.positions import positions_in

Indices = Sequence[Value | None]

COMBINES = {
    None: "replace",
    "add": "sum",
    "sum": "sum",
    "mean": "sum",
    "multiply": "prod",
    "prod": "prod",
    "amax": "max",
    "amin": "min",
}


def checked(index: Value, bound: int, wrap: bool = False) -> Value:
    varies = not is_fixed(bound, *index.shape) and not depends_on_data(bound, *index.shape)
    counting = positions_in(index.ssa) if varies else None
    if (
        counting
        and lowest(counting.low) >= 0
        and not depends_on_data(counting.high)
        and index.builder.symbols.may_require(bound - 1 - counting.high)
    ):
        return index  # The sizes decide, so a bad call is refused before it runs.
    return index.cast(I64).apply(itc.CheckIndexOp, bound, wrap)


@dataclass(frozen=True)
class _Selection:
    """What `x[indices]` selects, as rows of the indexed axes merged into one."""

    axes: list[int]
    others: list[int]
    rows: Value
    position: int
    """Where the axes of `rows` stand in `x[indices]`: in place if the indexed ones are adjacent."""

    @staticmethod
    def of(x: Value, indices: Indices) -> "_Selection":
        axes, axis, parts = list[int](), 0, list[tuple[Value, Dim]]()
        for index in indices:
            covered = range(axis, axis := axis + (index.rank if index and is_mask(index) else 1))
            if index is not None:
                refuse_if(not covered, "its mask is a scalar")
                extents = tuple(x.shape[n] for n in covered)
                if is_mask(index):
                    parts.append((selected_by(conformed(index, extents)), prod(extents)))
                else:
                    parts.append((checked(index, extents[0], wrap=True), extents[0]))
                axes += covered
        rows = parts[0][0]
        for index, extent in parts[1:]:
            rows = rows * extent + _broadcastable(index, rows.shape)
        others = [axis for axis in range(x.rank) if axis not in axes]
        return _Selection(axes, others, rows, axes[0] if axes[-1] - axes[0] < len(axes) else 0)

    def merged(self, x: Value, position: int) -> Value:
        """`x` with the indexed axes as one, at `position`."""
        shape = [x.shape[axis] for axis in self.others]
        shape.insert(position, prod(x.shape[axis] for axis in self.axes))
        order = [*self.others[:position], *self.axes, *self.others[position:]]
        return x.transpose(order).reshape(shape)


def selected_by(mask: Value) -> Value:
    """The row-major positions of the elements that are not zero."""
    builder, known = mask.builder, mask.builder.symbols.data.known
    if (array := builder.computed(mask)) is not None:
        return builder.constant(np.flatnonzero(array), I64)
    if mask.ssa not in known:
        count = mask.cast(BOOL).cast(I64).flatten().reduce("sum", [0])
        known[mask.ssa] = first_selected(mask, 0).narrow(0, 0, counted(count, mask.size))
    return known[mask.ssa]


def first_selected(mask: Value, fill: int) -> Value:
    """Those positions, followed by `fill` up to the size of the mask."""
    flat = mask.cast(BOOL).flatten()
    slots = mask.builder.constant(fill, I64).broadcast([flat.size + 1])
    # Slot 0 takes all that is not selected.
    places = flat.cast(I64).scan("sum", 0).where(flat, 0)
    return scatter_rows(slots, places, flat.positions(0), None).narrow(0, 1, flat.size)


def _broadcastable(x: Value, shape: Shape) -> Value:
    """Two masks may select equally many, although their counts have different names."""
    pairs = zip(x.shape, (*(1,) * x.rank, *shape)[len(shape) :], strict=True)
    return conformed(
        x, tuple(b if depends_on_data(a, b) and 1 not in (a, b) else a for a, b in pairs)
    )


def is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (BOOL, U8)


def flat_elements(x: Value, dim: int, index: Value) -> Value:
    """The row-major position in `x` of each element that `gather` or `scatter` addresses."""
    x, index, axis = x.with_rank(1), index.with_rank(1), x.axis(dim)
    flat = checked(index, x.shape[axis]) * prod(x.shape[axis + 1 :])
    for other in range(x.rank):
        if other != axis and index.shape[other] != 1:
            flat = flat + index.positions(other) * prod(x.shape[other + 1 :])
    return flat


def take_along(x: Value, dim: int, index: Value) -> Value:
    return x.flatten().gather(flat_elements(x, dim, index), 0).reshape(index.shape)


def scatter_rows(x: Value, rows: Value, updates: Operand, reduce: str | None) -> Value:
    updates, combine = x.like(updates).broadcast([rows.size, *x.shape[1:]]), COMBINES[reduce]
    if x.dtype == BOOL and reduce:
        ordered = {"sum": "amax", "prod": "amin"}.get(combine, reduce)
        return scatter_rows(x.cast(U8), rows, updates, ordered).cast(BOOL)
    return x.apply(itc.ScatterOp, rows.flatten(), updates, combine)


def coordinates(positions: Value, x: Value) -> list[Value]:
    strides = (prod(x.shape[axis + 1 :]) for axis in range(x.rank))
    # An empty tensor has no positions, but nothing may divide by its extent of 0.
    return [
        (positions / greatest(stride, 1)).fmod(greatest(extent, 1)) if x.rank > 1 else positions
        for stride, extent in zip(strides, x.shape, strict=True)
    ]


def coordinate_rows(positions: Value, x: Value) -> Value:
    columns = [column.along(0, 2) for column in coordinates(positions, x)]
    return concat(columns, 1) if columns else positions.like(0).broadcast([positions.size, 0])


def indexed(x: Value, indices: Indices) -> Value:
    """NumPy's `x[indices]`, where None stands for `:`."""
    selection = _Selection.of(x, indices)
    return selection.merged(x, selection.position).gather(selection.rows, selection.position)


def overwritten(x: Value, indices: Indices, values: Value, reduce: str | None) -> Value:
    """`x` after `x[indices] = values`, or after reducing the values into those places."""
    selection = _Selection.of(x, indices)
    rows, at, target = selection.rows, selection.position, selection.merged(x, 0)
    row: Shape = target.shape[1:]
    selected = (*row[:at], *rows.shape, *row[at:])
    updates = x.like(values).reshape(values.shape[max(values.rank - len(selected), 0) :])
    updates = _broadcastable(updates, selected).broadcast(selected)
    updates = updates.reshape([*row[:at], rows.size, *row[at:]])
    written = scatter_rows(target, rows, updates.move_axis(at, 0), reduce)
    order = [*selection.axes, *selection.others]
    return written.reshape(x.shape[axis] for axis in order).transpose(np.argsort(order).tolist())
