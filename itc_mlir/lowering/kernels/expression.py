"""Elementwise ops as part of another kernel: on the way in, or on the way out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, DType, Shape, dtype_of, shape_of
from itc_mlir.dialects.varying import data_conditions
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View, lanes_of
from itc_mlir.lowering.kernels.general.copies import reshaped
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.scalar import Element, apply_elementwise
from itc_mlir.sizes import depends_on_data

_JOINED_VECTORS = 4


def members_of(op: Operation) -> list[Operation]:
    """The producer and then the epilogue, also for an op that is not fused."""
    return op.members if isinstance(op, itc.FusedOp) else [op]


def has_elements(op: Operation) -> bool:
    """Whether no operand is empty, except when the result is too. Tuned kernels need that."""
    extents = {dim for value in (*itc.inputs_of(op), *op.results) for dim in shape_of(value)}
    from_data = set(filter(depends_on_data, extents))
    is_safe = not from_data or (from_data <= {*shape_of(op.results[0])} and not data_conditions(op))
    return 0 not in extents and is_safe


class Piece(NamedTuple):
    """A vector of a kernel's result, its place in that result, and the row to store it in."""

    vector: Element
    place: Sequence[Position]
    row: View


def pieces_of(vectors: Sequence[Element], index: Sequence[Position], row: View) -> list[Piece]:
    """Neighbouring vectors from `index` on."""
    starts = accumulate(map(lanes_of, vectors[:-1]), initial=0)
    return [
        Piece(vector, (*index[:-1], index[-1] + start), row)
        for vector, start in zip(vectors, starts, strict=True)
    ]


@dataclass(frozen=True)
class Expression:
    """Elementwise ops, and a view of each tensor that they read, all in the kernel's own shape."""

    ops: Sequence[Operation]
    views: Mapping[SSAValue, View]
    result: SSAValue
    produced: SSAValue | None = None
    """The value that the kernel computes in registers."""

    @staticmethod
    def epilogue(planner: KernelPlanner, op: Operation) -> "Expression":
        producer, *ops = members_of(op)
        return _over(planner, ops, (ops or [producer])[-1].results[0], producer.results[0])

    @staticmethod
    def prologue(planner: KernelPlanner, op: Operation) -> "Expression":
        ops = members_of(op)
        return _over(planner, ops, ops[-1].results[0], None)

    @staticmethod
    def reading(value: SSAValue, view: View) -> "Expression":
        return Expression([], {value: view}, value)

    @property
    def plain_view(self) -> View | None:
        """The view that this expression reads, if it does nothing else."""
        return None if self.ops else self.views.get(self.result)

    def mapped(self, change: Callable[[View], View]) -> "Expression":
        return replace(self, views={value: change(view) for value, view in self.views.items()})

    def arranged(self, planner: KernelPlanner, order: Shape, shape: Shape) -> "Expression":
        """With its axes permuted and then reshaped."""
        return self.mapped(lambda view: reshaped(planner, view.permuted(order), shape))

    def evaluate(self, k: KernelBuilder, *index: Position, lanes: int = 0) -> Element:
        """The lanes from `index` on, along the last axis."""
        values = {value: k.load(view, *index, lanes=lanes) for value, view in self.views.items()}
        return k.broadcast(self._computed(k, values, dtype_of(self.result)), lanes)

    def finish(
        self, k: KernelBuilder, vectors: Sequence[Element], index: Sequence[Position], row: View
    ) -> None:
        """Apply the epilogue to neighbouring vectors from `index` on, and store them in `row`."""
        self.finish_all(k, pieces_of(vectors, index, row))

    def finish_all(self, k: KernelBuilder, pieces: Sequence[Piece]) -> None:
        """Several vectors at a time: their long chains overlap, and a few packs narrow them."""
        while pieces:
            widths = (lanes_of(piece.vector) for piece in pieces[:_JOINED_VECTORS])
            whole = len([*takewhile(k.target.lanes.__eq__, widths)])
            count = 1 << max(whole, 1).bit_length() - 1
            self._finish_joined(k, pieces[:count])
            pieces = pieces[count:]

    def _finish_joined(self, k: KernelBuilder, pieces: Sequence[Piece]) -> None:
        joined = k.concat([piece.vector for piece in pieces])
        if all(piece.row is pieces[0].row for piece in pieces):
            pieces = pieces[:1]
        lanes = lanes_of(joined) // len(pieces)

        def load(view: View) -> Element:
            parts = [k.load(view, *piece.place, lanes=lanes) for piece in pieces]
            is_one = all(part.ssa is parts[0].ssa for part in parts)
            return parts[0] if is_one else k.concat([k.broadcast(x, lanes) for x in parts])

        assert self.produced is not None
        values = {value: load(view) for value, view in self.views.items()}
        result = self._computed(k, values | {self.produced: joined}, pieces[0].row.dtype)
        result = k.broadcast(result, lanes_of(joined))
        for number, (_, place, row) in enumerate(pieces):
            k.store(k.take(result, lanes, number * lanes), row, place[-1])

    def _computed(self, k: KernelBuilder, values: dict[SSAValue, Element], dtype: DType) -> Element:
        """Integers may come and go as `f32`, which spares converting them there and back."""
        for op in self.ops:
            (result,) = op.results
            is_to_float = isinstance(op, itc.CastOp) and dtype_of(result) == F32
            operands = [values[x].to(F32 if is_to_float else dtype_of(x)) for x in op.operands]
            if isinstance(op, itc.QuantizeOp) and result is self.result and dtype == F32:
                x, scale, zero_point = operands
                return k.snap_to_grid(x / scale, zero_point)
            values[result] = apply_elementwise(k, op, operands)
        return values[self.result].to(dtype)


def allocate_output(planner: KernelPlanner, op: Operation, order: Shape, shape: Shape) -> View:
    """Memory for a hot op's result, permuted and reshaped, with its last axis contiguous.

    It takes over a side input that nothing reads afterwards, whose lines are in the cache anyway.
    """
    (result,) = op.results
    producers_read = {x for covered in planner.covered for x in _read_around(covered, op)}
    for side in itc.inputs_of(op):
        free = (
            side.type == result.type and side not in producers_read and planner.may_overwrite(side)
        )
        if free and (view := _arranged(planner.view(side), order, shape)) is not None:
            planner.own(result, planner.view(side))
            return view
    view = _arranged(planner.allocate(result), order, shape)
    return view or planner.allocate(result, order).permuted(order).in_shape(*shape)


def _read_around(covered: Operation, last: Operation) -> Sequence[SSAValue]:
    """What one of a kernel's ops reads at other positions than those being written."""
    return members_of(last)[0].operands if covered is last else itc.inputs_of(covered)


def _arranged(view: View, order: Shape, shape: Shape) -> View | None:
    arranged = view.permuted(order).reshaped(shape)
    return arranged if arranged is not None and arranged.is_dense(len(shape) - 1) else None


def _over(
    planner: KernelPlanner, ops: Sequence[Operation], result: SSAValue, produced: SSAValue | None
) -> Expression:
    inside = {produced, *(op.results[0] for op in ops)}
    read = [value for op in ops for value in op.operands if value not in inside]
    views = {value: planner.view(value).broadcast_to(shape_of(result)) for value in read}
    return Expression(ops, views, result, produced)
