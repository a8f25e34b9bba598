"""A kernel's access to memory."""

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod

from xdsl.dialects import func, memref, vector
from xdsl.dialects.builtin import IndexType, IntegerAttr, MemRefType, i64
from xdsl.ir import Block, Region, SSAValue

from itc_mlir.dialects import kernel
from itc_mlir.dialects.types import BOOL, I8, I32, DType, Shape, memref_type, storage_dtype
from itc_mlir.lowering.kernels.builder.control import ControlBuilder
from itc_mlir.lowering.kernels.builder.index import Position, ceil_div, unravel
from itc_mlir.lowering.kernels.builder.vectors import lanes_of, value_type
from itc_mlir.lowering.kernels.builder.view import Buffer, View
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.sizes import Axes, is_fixed
from itc_mlir.support.targets import CACHE_LINE, Target


class KernelBuilder(ControlBuilder):
    """Builds one kernel. Its arguments are the number of the task, and `buffers`.

    Loads and stores take a view and a full index. Their lanes run along the view's last axis.
    """

    def __init__(self, target: Target, buffers: Sequence[Buffer], axes: Axes) -> None:
        types = [_memref_type(buffer.dtype, buffer.size) for buffer in buffers]
        super().__init__(Block(arg_types=[IndexType(), *types]), target, axes)
        self.task: tuple[Position, ...] = ()
        """The coordinates of the present point of the launch's grid."""
        self._memrefs = dict[Buffer, SSAValue](zip(buffers, self._entry.args[1:], strict=True))

    def points(self, grid: Shape, tasks: int) -> Iterator[None]:
        """A fixed grid has a task for each point. The tasks share out one that varies."""
        number, count = self.index(self._entry.args[0]), prod(grid)
        # Rounding up gives a lone point to the calling thread.
        first, stop = (ceil_div((number + end) * count, tasks) for end in (0, 1))  # pyright: ignore[reportArgumentType]
        for point in self.loop(first, stop):
            self.task = unravel(point, grid)
            yield

    def finish(self, name: str) -> func.FuncOp:
        self._entry.add_op(func.ReturnOp())
        signature = ([argument.type for argument in self._entry.args], [])
        return func.FuncOp(name, signature, Region(self._entry), "private")

    def scratch(self, shape: Sequence[int], dtype: DType) -> View:
        """Memory of this task alone, with room to read one vector past its end."""
        view = View.allocate(shape, dtype)
        size = view.size + CACHE_LINE
        operands = [[] if is_fixed(size) else [self.extent(size)], []]
        allocation = memref.AllocaOp(operands=operands, result_types=[_memref_type(dtype, size)])
        self._entry.add_op(allocation)
        self._memrefs[view.buffer] = allocation.memref
        return view

    def load(self, view: View, *index: Position, lanes: int = 0) -> Element:
        """Without `lanes`, or where the last axis is a broadcast, the result is a scalar."""
        stride = view.strides[-1] if lanes > 1 else 1
        lanes = lanes if stride else 0
        if view.buffer.is_number:
            return self.constant(
                view.buffer.read().view(storage_dtype(view.dtype)).item(), view.dtype
            )
        offset = view[index].offset
        if lanes and stride != 1:
            return self.gather(view, self.number(offset) + self.lane_numbers(lanes) * stride)
        operands = [self._memrefs[view.buffer], self.index_value(offset)]
        return self._read(vector.LoadOp if lanes else memref.LoadOp, operands, view.dtype, lanes)

    def gather(self, view: View, offsets: Element) -> Element:
        """Load from the view's buffer at a vector of offsets from its start."""
        if view.buffer.is_number:
            return self.load(view)
        operands = [self._memrefs[view.buffer], offsets.ssa]
        return self._read(kernel.GatherOp, operands, view.dtype, lanes_of(offsets))

    def store(self, value: Element, view: View, *index: Position, lanes: int = 0) -> None:
        """`lanes` is needed only where `value` may be a scalar that stands for a vector."""
        lanes = lanes or lanes_of(value)
        stored = self.broadcast(value.to(I8) if value.dtype == BOOL else value, lanes).ssa
        offset, buffer = view[index].offset, self._memrefs[view.buffer]
        if lanes > 1 and view.strides[-1] != 1:
            offsets = self.number(offset) + self.lane_numbers(lanes) * view.strides[-1]
            self.block.add_op(kernel.ScatterOp.create(operands=[stored, buffer, offsets.ssa]))
        else:
            op = vector.StoreOp if lanes else memref.StoreOp
            self.block.add_op(op.create(operands=[stored, buffer, self.index_value(offset)]))

    def columns(self, matrix: View, top: Position) -> Iterator[tuple[Position, Element]]:
        """Each column of a vector's worth of rows from `top` on. The last row fills it up."""
        (rows, columns), lanes = matrix.shape, self.target.lanes
        sources = [matrix[self.settled(self.least(top + n, rows - 1))] for n in range(lanes)]
        for at, count in self.tiles(columns, lanes):
            read = (self.broadcast(self.load(row, at, lanes=count), count) for row in sources)
            wide = (row.to(I32) if row.dtype == BOOL else row for row in read)
            square = self.transposed([self.padded(row, lanes) for row in wide])
            yield from ((at + n, square[n].to(matrix.dtype)) for n in range(count))

    def prefetch(self, view: View, *index: Position, level: int = 1) -> None:
        if view.buffer.is_number:
            return
        operands = [self._memrefs[view.buffer], self.index_value(view[index].offset)]
        properties = {"level": IntegerAttr(level, i64)}
        self.block.add_op(kernel.PrefetchOp.create(operands=operands, properties=properties))

    def _read(self, op: type, operands: list[SSAValue], dtype: DType, lanes: int) -> Element:
        load = op.create(operands=operands, result_types=[value_type(_stored(dtype), lanes)])
        self.block.add_op(load)
        return Element(self, load.results[0], _stored(dtype)).to(dtype)


def _stored(dtype: DType) -> DType:
    return I8 if dtype == BOOL else dtype


@cache
def _memref_type(dtype: DType, size: int) -> MemRefType:
    return memref_type([size], value_type(_stored(dtype), 0))
