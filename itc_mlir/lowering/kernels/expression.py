"""Elementwise ops as part of another kernel: on the way in, or on the way out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import Shape, dtype_of, shape_of
from itc_mlir.dialects.varying import data_conditions
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View, lanes_of
from itc_mlir.lowering.kernels.general.copies import reshaped
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.scalar import Element, apply_elementwise
from itc_mlir.sizes import depends_on_data


def members_of(op: Operation) -> list[Operation]:
    """The producer and then the epilogue, also for an op that is not fused."""
    return op.members if isinstance(op, itc.FusedOp) else [op]


def has_elements(op: Operation) -> bool:
    """Whether no operand is empty, except when the result is too. Tuned kernels need that."""
    extents = {dim for value in (*itc.inputs_of(op), *op.results) for dim in shape_of(value)}
    from_data = set(filter(depends_on_data, extents))
    is_safe = not from_data or (from_data <= {*shape_of(op.results[0])} and not data_conditions(op))
    return 0 not in extents and is_safe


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

    def evaluate(
        self, k: KernelBuilder, *index: Position, lanes: int = 0, produced: Element | None = None
    ) -> Element:
        """The lanes from `index` on, along the last axis."""
        lanes = lanes if produced is None else lanes_of(produced)
        values = {value: k.load(view, *index, lanes=lanes) for value, view in self.views.items()}
        if self.produced is not None and produced is not None:
            values[self.produced] = produced
        for op in self.ops:
            values[op.results[0]] = apply_elementwise(k, op, [values[x] for x in op.operands])
        return k.broadcast(values[self.result], lanes)

    def finish(
        self, k: KernelBuilder, vectors: Sequence[Element], index: Sequence[Position], row: View
    ) -> None:
        """Apply the epilogue to neighbouring vectors from `index` on, and store them in `row`."""
        *outer, column = index
        # Joined vectors narrow to bytes with a few packs, instead of one slow store each.
        most = 4 // min(4, dtype_of(self.result).itemsize)
        while vectors:
            whole = sum(lanes_of(vector) == k.target.lanes for vector in vectors[:most])
            count = 1 << max(whole, 1).bit_length() - 1
            joined, vectors = k.concat(vectors[:count]), vectors[count:]
            k.store(self.evaluate(k, *outer, column, produced=joined).to(row.dtype), row, column)
            column += lanes_of(joined)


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
