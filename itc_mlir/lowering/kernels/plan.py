"""What the planner gives: buffers, and the kernels to launch on them in order."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects import func
from xdsl.dialects.builtin import LocationAttr, TensorType, UnknownLoc

from itc_mlir.lowering.kernels.builder import Buffer
from itc_mlir.lowering.kernels.spec import KernelSpec
from itc_mlir.support.sizes import Axes

Kernel = KernelSpec | func.FuncOp
"""A kernel that is yet to be generated, or one that a module at the loop stage spells out."""


@dataclass(frozen=True)
class Jump:
    """Go on that many steps further, unless the step has a buffer whose first byte is nonzero."""

    distance: int


@dataclass(frozen=True)
class Bind:
    """Give a size the value in the step's buffer."""

    symbol: str


@dataclass(frozen=True)
class Launch:
    """One step of a run."""

    name: str
    """The kernel's. Launches of one kernel share it."""
    kernel: Kernel | Jump | Bind
    tasks: int
    buffers: Sequence[Buffer]
    multiply_adds: int = 0
    integer: bool = False
    location: LocationAttr = field(default_factory=UnknownLoc)

    @staticmethod
    def of(step: Jump | Bind, buffers: Sequence[Buffer]) -> "Launch":
        """The scheduler knows a jump by its having no tasks."""
        return Launch(type(step).__name__.lower(), step, int(isinstance(step, Bind)), buffers)


@dataclass(frozen=True)
class Plan:
    inputs: dict[Buffer, TensorType]
    outputs: dict[Buffer, TensorType]
    launches: Sequence[Launch]
    axes: Axes = field(default_factory=Axes)

    @property
    def kernels(self) -> list[Kernel]:
        """The distinct ones."""
        steps = dict.fromkeys(launch.kernel for launch in self.launches)
        return [step for step in steps if not isinstance(step, Jump | Bind)]

    @property
    def constants(self) -> list[Buffer]:
        """In the order in which they are first read, as are the temporaries."""
        return [buffer for buffer in self._inner_buffers() if buffer.is_constant]

    @property
    def temporaries(self) -> list[Buffer]:
        return [buffer for buffer in self._inner_buffers() if not buffer.is_constant]

    def _inner_buffers(self) -> list[Buffer]:
        used = dict.fromkeys(buffer for launch in self.launches for buffer in launch.buffers)
        return [b for b in used if b not in self.inputs and b not in self.outputs]
