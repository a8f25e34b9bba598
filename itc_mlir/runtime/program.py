"""A compiled model as plain data: machine code, weights and the plan of its memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itc_mlir.support.sizes import Axes, Dim, Sizes, parse_dim, substitute
from itc_mlir.support.targets import Target


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[Dim, ...]
    """An extent that varies is an expression, such as `tokens`."""
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Step:
    """One launch of a kernel, as a profile describes it."""

    kernel: str
    modules: tuple[str, ...]
    """The paths of the PyTorch modules that it covers."""
    tasks: int
    multiply_adds: int
    integer: bool
    """Whether the multiply-adds are of integers."""
    bytes: int
    varying: tuple[str, str] | None = None
    """The multiply-adds and bytes as sizes. The numbers above are then the example's."""

    def at(self, sizes: Sizes) -> "Step":
        if self.varying is None:
            return self
        work, traffic = (substitute(parse_dim(text), sizes) for text in self.varying)
        return replace(self, multiply_adds=work, bytes=traffic)


@dataclass(frozen=True)
class Program:
    """A compiled model for one target.

    The code reads a table of slots: inputs, outputs, sizes, constants, then the arena's buffers.
    With dynamic shapes, it lays out the arena and the scratch memory itself on each call.
    """

    code: tuple[bytes, ...]
    """Object files that link with each other, and define the functions of `scheduler.ll`."""
    llvm_ir: bytes
    """What the code was compiled from, compressed by zlib. A loaded artifact has none."""
    target: Target
    threads: int
    """The number of threads that the work was divided for."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    constants: tuple[NDArray[np.uint8], ...]
    digests: tuple[str, ...]
    """For each constant, a name that only equal constants share."""
    arena_offsets: tuple[int, ...]
    arena_bytes: int
    scratch_bytes: int
    """For each thread."""
    failures: tuple[str, ...]
    """The message of each run-time check. A run returns the number of a failed one, from 1."""
    steps: tuple[Step, ...]
    axes: Axes = field(default_factory=Axes)

    @property
    def example_inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(TensorSpec(self.axes.typical_shape(x.shape), x.dtype) for x in self.inputs)

    def is_within(self, work: int, sizes: Sizes) -> bool:
        """Whether a call's multiply-adds and bytes add up to less than `work`."""
        costs = (step.multiply_adds + step.bytes for step in self.largest_steps(sizes))
        return all(done < work for done in accumulate(costs))

    def largest_steps(self, sizes: Sizes) -> Iterator[Step]:
        """For those sizes of the inputs, with the most that the data can ask for."""
        bounds = self.axes.bounds.items()
        most = {name: substitute(self.axes.largest(bound), sizes) for name, bound in bounds}
        return (step.at({**sizes, **most}) for step in self.steps)

    @property
    def most_tasks(self) -> int:
        """The largest task count of any step, which limits the useful number of threads."""
        return max([1, *(step.tasks for step in self.steps)])
