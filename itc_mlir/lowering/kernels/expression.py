"""Elementwise ops as part of another kernel: on the way in, or on the way out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import inf, prod
from typing import NamedTuple, TypeVar

from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, INTEGERS, DType, Shape, dtype_of, integer_range, shape_of
from itc_mlir.dialects.varying import data_conditions
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View, lanes_of
from itc_mlir.lowering.kernels.general.copies import reshaped
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.scalar import Element, apply_elementwise
from itc_mlir.support.sizes import may_be_empty
from itc_mlir.transforms.values import uniform_value

_JOINED_VECTORS = 4
_Item = TypeVar("_Item")


def members_of(op: Operation) -> list[Operation]:
    """The producer and then the epilogue, also for an op that is not fused."""
    return op.members if isinstance(op, itc.FusedOp) else [op]


def has_elements(op: Operation) -> bool:
    """Whether no operand is empty, except when the result is too. Tuned kernels need that."""
    extents = {dim for value in (*itc.inputs_of(op), *op.results) for dim in shape_of(value)}
    unsure = {*filter(may_be_empty, extents)} - {*shape_of(op.results[0]), *swept_extents(op)}
    return 0 not in extents and not unsure and (is_sweep(op) or not data_conditions(op))


def is_sweep(op: Operation) -> bool:
    return isinstance(members_of(op)[0], itc.ConvOp | itc.PoolOp | itc.RecurrentOp)


def swept_extents(op: Operation) -> Shape:
    """Those along which a window or a recurrence moves. As in PyTorch, none may be empty."""
    if not is_sweep(op):
        return ()
    shape = shape_of((producer := members_of(op)[0]).operands[0])
    return shape[:1] if isinstance(producer, itc.RecurrentOp) else shape[2:]


class Piece(NamedTuple):
    """A vector of a kernel's result, its place in that result, and the row to store it in."""

    vector: Element
    place: Sequence[Position]
    row: View


def pieces_of(
    k: KernelBuilder, vectors: Sequence[Element], index: Sequence[Position], row: View
) -> list[Piece]:
    """Neighbouring vectors from `index` on."""
    pieces, start = list[Piece](), index[-1]
    for group in _joinable(vectors, lanes_of, k.target.lanes):
        pieces.append(Piece(joined := k.concat(group), (*index[:-1], start), row))
        start += lanes_of(joined)
    return pieces


def _joinable(
    items: Sequence[_Item], width: Callable[[_Item], int], lanes: int
) -> Iterator[Sequence[_Item]]:
    """Runs of one width that make a power of two, and a few vectors at most."""
    for size, run in groupby(items, width):
        rest = [*run]
        most = _JOINED_VECTORS * lanes // max(size, lanes) if size.bit_count() == 1 else 1
        while rest:
            count = 1 << min(len(rest), most).bit_length() - 1
            yield rest[:count]
            del rest[:count]


@dataclass(frozen=True)
class Expression:
    """Elementwise ops, and a view of each tensor that they read, all in the kernel's own shape."""

    ops: Sequence[Operation]
    views: Mapping[SSAValue, View]
    result: SSAValue
    produced: SSAValue | None = None
    """The value that the kernel computes in registers."""
    fits_i32: bool = False
    """Whether it ends in a quantize op that never has to round a number past that range."""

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
        self.finish_all(k, pieces_of(k, vectors, index, row))

    def finish_all(self, k: KernelBuilder, pieces: Sequence[Piece]) -> None:
        """Several vectors at a time: their long chains overlap, and a few packs narrow them."""

        def width(piece: Piece) -> int:
            return lanes_of(piece.vector)

        for group in _joinable(sorted(pieces, key=width), width, k.target.lanes):
            self._finish_joined(k, group)

    def _finish_joined(self, k: KernelBuilder, pieces: Sequence[Piece]) -> None:
        joined, lanes = k.concat([piece.vector for piece in pieces]), lanes_of(pieces[0].vector)

        def load(view: View) -> Element:
            if not any(view.strides):
                return k.load(view)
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
            if isinstance(op, itc.QuantizeOp) and result is self.result:
                x, scale, zero_point = operands
                if dtype == F32:
                    return k.snap_to_grid(x / scale, zero_point)
                return k.round_to_grid(x / scale, zero_point, self.fits_i32).to(dtype)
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
    scales = _scales(ops)
    stored = {x: _in_memory(planner.view(x)) if x in scales else planner.view(x) for x in read}
    views = {value: view.broadcast_to(shape_of(result)) for value, view in stored.items()}
    return Expression(ops, views, result, produced, _fits_i32(ops))


def _scales(ops: Sequence[Operation]) -> set[SSAValue]:
    """The factors and offsets of a requantization, which differ between layers of one shape."""
    if not ops or not isinstance(ops[-1], itc.QuantizeOp):
        return set()
    terms = (x for op in ops if isinstance(op, itc.MulOp | itc.AddOp) for x in op.operands)
    return {x for x in terms if dtype_of(x) == F32 and uniform_value(x) not in (None, 0, 1)}


def _in_memory(view: View) -> View:
    """A lone number would be compiled into the kernel, which no other layer could then share."""
    if not view.buffer.is_number:
        return view
    return View.constant(view.buffer.read().repeat(2), view.buffer.name)[0]


def _fits_i32(ops: Sequence[Operation]) -> bool:
    if not ops or not isinstance(last := ops[-1], itc.QuantizeOp):
        return False
    return uniform_value(last.scale) == 1 and _largest(last.input, ops) < 2**30


def _largest(value: SSAValue, ops: Sequence[Operation]) -> float:
    """A bound on a value's magnitude, from the dtypes and constants that `ops` compute it from."""
    if (dtype := dtype_of(value)) in INTEGERS:
        return max(map(abs, integer_range(dtype)))
    if (constant := itc.constant_value(value)) is not None:
        return float(abs(constant).max(initial=0))
    match op := value.owner:
        case itc.AddOp() | itc.MulOp() if op in ops and op.result.has_one_use():
            bounds = (_largest(operand, ops) for operand in op.operands)
            return sum(bounds) if isinstance(op, itc.AddOp) else prod(bounds)
        case itc.CastOp() | itc.ReluOp() | itc.GeluOp() | itc.SiluOp() if op in ops:
            return _largest(op.input, ops) if dtype == F32 else inf
    return inf
