"""Buffers, and strided views of them. Reshaping, transposing and slicing move no data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from itc_mlir.dialects.strided import Strided
from itc_mlir.dialects.types import Array, DType, Shape, storage_dtype
from itc_mlir.lowering.kernels.builder.index import Index, Position, fixed
from itc_mlir.support.sizes import is_fixed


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

    def move_to(self, data: Array) -> None:
        """Its bytes now lie there, so what they were computed from can be freed."""
        self.contents = lambda: data.view(storage_dtype(self.dtype))


@dataclass(frozen=True, eq=False)
class View(Strided):
    """A tensor within a buffer. The offset counts elements."""

    buffer: Buffer
    dtype: DType
    offset: Position = 0

    @staticmethod
    def allocate(shape: Sequence[int], dtype: DType, layout: Sequence[int] | None = None) -> "View":
        """A view of a new buffer. `layout` lists the axes from outermost to innermost."""
        dense = Strided.dense(shape, layout)
        return View(dense.shape, dense.strides, Buffer(dense.size, dtype), dtype)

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
    def is_constant(self) -> bool:
        """Whether its elements are known at compile time. A slice of a constant may vary."""
        is_placed = not isinstance(self.offset, Index) and is_fixed(self.offset)
        return self.buffer.is_constant and is_placed and is_fixed(*self.shape, *self.strides)

    def read(self) -> Array:
        """The elements of a view of a constant."""
        flat = self.buffer.read()
        strides = [stride * flat.itemsize for stride in self.strides]
        dtype, start = storage_dtype(self.dtype), fixed(self.offset) * flat.itemsize
        return np.ndarray(self.shape, dtype, flat.view(np.uint8), start, strides)

    def __getitem__(self, index: Position | tuple[Position, ...]) -> "View":
        """Fix the leading axes."""
        index = index if isinstance(index, tuple) else (index,)
        offset = self.offset
        for position, stride in zip(index, self.strides, strict=False):
            offset += position * stride
        count = len(index)
        return View(self.shape[count:], self.strides[count:], self.buffer, self.dtype, offset)

    def sliced(
        self, start: Sequence[Position], shape: Sequence[int], step: Sequence[int] | None = None
    ) -> Self:
        strided = super().sliced([0] * len(start), shape, step)
        return replace(strided, offset=self[tuple(start)].offset)

    def narrowed(self, axis: int, start: Position, count: Position) -> "View":
        """A slice along one axis."""
        shape = list[Any](self.shape)
        shape[axis] = count
        return replace(self, shape=tuple(shape), offset=self.offset + start * self.strides[axis])
