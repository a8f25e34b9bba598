"""Where a tensor's elements lie in flat memory. Views change only that, and move no data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import Shape, shape_of
from itc_mlir.support.sizes import magnitude

ViewOp = itc.ReshapeOp | itc.TransposeOp | itc.SliceOp | itc.BroadcastOp
"""The ops that native code turns into strides, where it can."""


@dataclass(frozen=True, eq=False)
class Strided:
    """Strides count elements."""

    shape: Shape
    strides: Shape

    @staticmethod
    def dense(shape: Sequence[int], layout: Sequence[int] | None = None) -> "Strided":
        """`layout` lists the axes from outermost to innermost."""
        strides, size = [0] * len(shape), 1
        for axis in reversed(layout or range(len(shape))):
            strides[axis], size = size, size * shape[axis]
        return Strided(tuple(shape), tuple(strides))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def layout(self) -> tuple[int, ...]:
        """The axes from the largest stride to the smallest."""
        return tuple(
            sorted(range(len(self.shape)), key=lambda axis: -magnitude(self.strides[axis]))
        )

    def is_dense(self, first_axis: int = 0) -> bool:
        """Whether the axes from `first_axis` on are one row-major run."""
        inner = Strided(self.shape[first_axis:], self.strides[first_axis:])
        return inner.size == 0 or inner._runs() in ([], [(inner.size, 1)])

    def after(self, op: ViewOp) -> Self | None:
        """The op's result as a view of its input, or None if it takes a copy."""
        match op:
            case itc.TransposeOp():
                return self.permuted(op.permutation.get_values())
            case itc.SliceOp():
                return self.sliced(op.start.get_values(), shape_of(op.result), op.steps)
            case itc.BroadcastOp():
                return self.broadcast_to(shape_of(op.result))
            case itc.ReshapeOp():
                return self.reshaped(shape_of(op.result))

    def sliced(
        self, start: Sequence[int], shape: Sequence[int], step: Sequence[int] | None = None
    ) -> Self:
        steps = step or (1,) * len(shape)
        strides = tuple(stride * by for stride, by in zip(self.strides, steps, strict=True))
        return replace(self, shape=tuple(shape), strides=strides)

    def permuted(self, order: Sequence[int]) -> Self:
        shape, strides = (tuple(row[axis] for axis in order) for row in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast_to(self, shape: Shape) -> Self:
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *own))

    def unbroadcast(self) -> Self:
        """The distinct elements: each repeated axis shrinks to one."""
        pairs = zip(self.shape, self.strides, strict=True)
        return replace(self, shape=tuple(n if stride or not n else 1 for n, stride in pairs))

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """The view in another shape, or None if no strides can express that."""
        if self.size == 0:
            return replace(self, shape=tuple(shape), strides=(0,) * len(shape))
        runs = self._runs()
        strides: list[int] = []
        remaining, stride = 1, 1
        for extent in reversed(shape):
            if remaining == 1 and extent != 1:
                remaining, stride = runs.pop()
            if remaining % extent != 0:
                return None
            strides.append(stride)
            remaining, stride = remaining // extent, stride * extent
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def in_shape(self, *shape: int) -> Self:
        """Reshape a view whose strides are known to allow it."""
        view = self.reshaped(shape)
        assert view is not None, f"strides {self.strides} of {self.shape} do not allow {shape}"
        return view

    def _runs(self) -> list[tuple[int, int]]:
        """The extent and stride of each group of axes that steps evenly through memory."""
        runs: list[tuple[int, int]] = []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if extent != 1:
                merges = runs and runs[-1][1] == extent * stride
                runs.append((extent * runs.pop()[0] if merges else extent, stride))
        return runs
