"""The plan under construction: where each tensor lives, and the launches so far."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import prod
from typing import TypeVar

from xdsl.dialects import arith
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
)
from xdsl.ir import Block, Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.control import is_in_control_flow
from itc_mlir.dialects.itc.base import possibly
from itc_mlir.dialects.itc.constants import dense_array
from itc_mlir.dialects.origin import merged_location
from itc_mlir.dialects.types import Shape, dtype_of, shape_of
from itc_mlir.lowering.kernels.builder import Buffer, KernelBuilder, View
from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.choices import Choices
from itc_mlir.lowering.kernels.plan import Jump, Launch
from itc_mlir.lowering.kernels.spec import Generator, KernelSpec
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import (
    Axes,
    Dim,
    depends_on_data,
    describe_condition,
    greatest,
    highest,
    is_fixed,
    least,
    lowest,
)
from itc_mlir.support.targets import Target

_Option = TypeVar("_Option")
_LEAST_PARALLEL_CYCLES = 4000
"""Below this, handing work to other threads costs more than it saves."""
_MOST_TASKS_PER_THREAD = 16


class KernelPlanner:
    def __init__(
        self, target: Target, threads: int, choices: Choices, axes: Axes | None = None
    ) -> None:
        self.target, self.threads, self._choices = target, threads, choices
        self.axes = Axes() if axes is None else axes
        self.launches: list[Launch] = []
        self.covered: Sequence[Operation] = ()
        """The ops that the next kernels compute."""
        self.foreign: set[Operation] = set()
        """The upstream ops that the module came with, whose indices nothing has checked."""
        self.tiled_by_hand: dict[Operation, dict[str, int]] = {}
        """The tilings that no kernel has taken up yet."""
        self.lowered: set[Operation] = set()
        self.copies = defaultdict[Buffer, dict[Hashable, View]](dict)
        """The rearranged copies of each buffer's present contents."""
        self._checked: set[Dim] = set()
        self._names: dict[KernelSpec, str] = {}
        self._views: dict[SSAValue, View] = {}
        self._owners: dict[Buffer, SSAValue | None] = {}

    def argument(self, value: SSAValue) -> View:
        """The caller's memory, which no kernel may overwrite."""
        view = self._views[value] = View.allocate(shape_of(value), dtype_of(value))
        return view

    def view(self, value: SSAValue) -> View:
        if value not in self._views:
            self._views[value] = _constant_view(value)
        return self._views[value]

    def alias(self, value: SSAValue, view: View) -> None:
        """Let `value` share memory with what is already there."""
        self._views[value] = view
        self._owners[view.buffer] = None

    def own(self, value: SSAValue, view: View) -> View:
        """Give `value` a whole buffer, which no other live value sees."""
        self._views[value] = view
        self._owners[view.buffer] = value
        self.copies.pop(view.buffer, None)
        return view

    def allocate(self, value: SSAValue, layout: Shape | None = None) -> View:
        layout = itc.layout_of(value) if layout is None else layout
        return self.own(value, View.allocate(shape_of(value), dtype_of(value), layout))

    def may_overwrite(self, value: SSAValue) -> bool:
        """Whether the ops being lowered are the last to read the memory of `value`."""
        readers = (_beside(value, use.operation) for use in value.uses)
        return self._owners.get(self.view(value).buffer) is value and all(
            reader in self.lowered or reader in self.covered for reader in readers
        )

    def require(self, margins: Sequence[Dim]) -> bool:
        """Have each call check that none is negative. False if one always is."""
        undecided = [margin for margin in dict.fromkeys(margins) if lowest(margin) < 0]
        is_guarded = any(map(is_in_control_flow, self.covered))
        if late := [margin for margin in undecided if is_guarded or depends_on_data(margin)]:
            self.check(late)
        if early := [margin for margin in undecided if margin not in late]:
            self.axes = self.axes.requiring(early)
        return possibly(*undecided)

    def check(self, margins: Sequence[Dim], failure: str = "") -> None:
        """Have the run stop at this point if one is negative."""
        if undecided := [
            m for m in dict.fromkeys(margins) if lowest(m) < 0 and m not in self._checked
        ]:
            if not any(map(is_in_control_flow, self.covered)):
                self._checked.update(undecided)
            self.launch("check", (1,), _check_sizes, undecided, failure, serves_empty=True)
            self.stop_if_failed()

    def stop_if_failed(self) -> None:
        self.launches.append(Launch.of(Jump(1), []))

    def threads_for(self, cycles: Dim) -> Dim:
        """How many threads are worth using for work that takes about that long on one."""
        return greatest(1, least(self.threads, 2 * cycles // _LEAST_PARALLEL_CYCLES))

    def choose(self, problem: object, options: Sequence[_Option]) -> _Option:
        """One of the ways to build the next kernel, which are ordered from the most promising."""
        question = f"{self.target.name}, {self.threads} threads: {problem}"
        return self._choices.pick(len(self.launches), question, options)

    def launch(
        self,
        kind: str,
        grid: Shape,
        generator: Generator,
        *arguments: object,
        multiply_adds: int = 0,
        integer: bool = False,
        serves_empty: bool = False,
    ) -> None:
        """Run the kernel that `generator(k, *arguments)` builds, once for each point of `grid`.

        Unless it `serves_empty` tensors, it does nothing when the data leaves a buffer empty.
        """
        tasks = self._tasks_for(prod(grid))
        spec, buffers = KernelSpec.of(
            generator, self.target, grid, tasks, self.axes, arguments, serves_empty
        )
        name = self._names.setdefault(spec, f"{kind}_{len(self.launches)}")
        location = merged_location(self.covered)
        self.launches.append(Launch(name, spec, tasks, buffers, multiply_adds, integer, location))

    def _tasks_for(self, points: Dim) -> int:
        """The number never varies, so a thread that is late for one call cannot upset the next."""
        if is_fixed(points):
            return points
        each = min(
            max(2, ceil_div(self.axes.typical(points), self.threads)), _MOST_TASKS_PER_THREAD
        )
        return 1 if self.threads == 1 else int(min(highest(points), each * self.threads))


def _beside(value: SSAValue, op: Operation) -> Operation:
    """The op, or the one around it that stands in the value's own block."""
    block = value.owner if isinstance(value.owner, Block) else value.owner.parent
    while op.parent is not block and (parent := op.parent_op()) is not None:
        op = parent
    return op


def _check_sizes(k: KernelBuilder, margins: Sequence[Dim], failure: str) -> None:
    for margin in margins:
        k.require(k.number(margin) >= 0, failure or describe_condition(margin))


def _constant_view(value: SSAValue) -> View:
    match op := value.owner:
        case itc.ParameterOp():
            return View.constant(op.array, op.weight.data.name)
        case itc.ConstantOp() | arith.ConstantOp() if isinstance(
            op.value, DenseIntOrFPElementsAttr
        ):
            return View.constant(dense_array(op.value))
    raise UnsupportedError(f"a value of type {value.type} has no place in memory")
