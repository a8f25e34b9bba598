"""Buffers, and strided views of them. Reshaping, transposing and slicing move no data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from itc_mlir.dialects.types import Array, DType, Shape, storage_dtype
from itc_mlir.lowering.kernels.builder.index import Position, fixed


@dataclass(eq=False)
class Buffer:
    """Flat memory: an input, a constant, a tensor in the arena, or a thread's scratch."""

    size: int
    dtype: DType
    contents: Callable[[], Array] | None = None
    """Gives a constant's elements. Packing waits for this call, so few copies exist at once."""
    name: str = "constant"

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_constant(self) -> bool:
        return self.contents is not None

    @property
    def is_number(self) -> bool:
        """Whether it is a constant of one element, which kernels hold in their code."""
        return self.is_constant and self.size == 1

    def read(self) -> Array:
        """A constant's elements as they lie in memory."""
        assert self.contents is not None
        return np.ascontiguousarray(self.contents(), storage_dtype(self.dtype)).reshape(self.size)


@dataclass(frozen=True, eq=False)
class View:
    """A tensor within a buffer. Strides and offset count elements."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Position = 0

    @staticmethod
    def allocate(shape: Sequence[int], dtype: DType, layout: Shape | None = None) -> "View":
        """A view of a new buffer. `layout` lists the axes from outermost to innermost."""
        strides, size = [0] * len(shape), 1
        for axis in reversed(layout or range(len(shape))):
            strides[axis], size = size, size * shape[axis]
        return View(Buffer(size, dtype), dtype, tuple(shape), tuple(strides))

    @staticmethod
    def constant(array: Array, name: str = "constant") -> "View":
        return View.deferred(array.shape, array.dtype, name, lambda: array)

    @staticmethod
    def deferred(shape: Shape, dtype: DType, name: str, contents: Callable[[], Array]) -> "View":
        """A constant that is computed when it is read."""
        view = View.allocate(shape, dtype)
        view.buffer.contents, view.buffer.name = contents, name
        return view

    @property
    def size(self) -> int:
        return prod(self.shape)

    def read(self) -> Array:
        """The elements of a view of a constant."""
        flat = self.buffer.read()
        strides = [stride * flat.itemsize for stride in self.strides]
        dtype, start = storage_dtype(self.dtype), fixed(self.offset) * flat.itemsize
        return np.ndarray(self.shape, dtype, flat.view(np.uint8), start, strides)

    @property
    def layout(self) -> Shape:
        """The axes from the largest stride to the smallest."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    def is_dense(self, first_axis: int = 0) -> bool:
        """Whether the axes from `first_axis` on are one row-major run."""
        inner = replace(self, shape=self.shape[first_axis:], strides=self.strides[first_axis:])
        flat = inner.reshaped((inner.size,))
        return flat is not None and (inner.size <= 1 or flat.strides == (1,))

    def __getitem__(self, index: Position | tuple[Position, ...]) -> "View":
        """Fix the leading axes."""
        index = index if isinstance(index, tuple) else (index,)
        offset = self.offset
        for position, stride in zip(index, self.strides, strict=False):
            offset += position * stride
        count = len(index)
        return View(self.buffer, self.dtype, self.shape[count:], self.strides[count:], offset)

    def sliced(
        self, start: Sequence[Position], shape: Sequence[int], step: Sequence[int] | None = None
    ) -> "View":
        steps = step or (1,) * len(shape)
        strides = tuple(stride * by for stride, by in zip(self.strides, steps, strict=True))
        return View(self.buffer, self.dtype, tuple(shape), strides, self[tuple(start)].offset)

    def narrowed(self, axis: int, start: Position, count: int) -> "View":
        """A slice along one axis."""
        shape = [*self.shape]
        shape[axis] = count
        return replace(self, shape=tuple(shape), offset=self.offset + start * self.strides[axis])

    def permuted(self, order: Sequence[int]) -> "View":
        shape, strides = (tuple(row[axis] for axis in order) for row in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast_to(self, shape: Shape) -> "View":
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *own))

    def unbroadcast(self) -> "View":
        """The distinct elements: each repeated axis shrinks to one."""
        pairs = zip(self.shape, self.strides, strict=True)
        return replace(self, shape=tuple(n if stride else min(n, 1) for n, stride in pairs))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """The view in another shape, or None if no strides can express that."""
        if self.size == 0:
            return replace(self, shape=tuple(shape), strides=(0,) * len(shape))
        runs = self._runs()
        strides: list[int] = []
        remaining, stride = 1, 1
        for extent in reversed(shape):
            if remaining == 1 and extent > 1:
                remaining, stride = runs.pop()
            if remaining % extent:
                return None
            strides.append(stride)
            remaining, stride = remaining // extent, stride * extent
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def in_shape(self, *shape: int) -> "View":
        """Reshape a view whose strides are known to allow it."""
        view = self.reshaped(shape)
        assert view is not None, f"strides {self.strides} of {self.shape} do not allow {shape}"
        return view

    def _runs(self) -> list[tuple[int, int]]:
        """The extent and stride of each group of axes that steps evenly through memory."""
        runs: list[tuple[int, int]] = []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if extent > 1:
                merges = runs and runs[-1][1] == extent * stride
                runs.append((extent * runs.pop()[0] if merges else extent, stride))
        return runs
