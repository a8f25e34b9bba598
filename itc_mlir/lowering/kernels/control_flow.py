"""Branches, loops, checks and sizes from the data, as steps of a plan."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from xdsl.dialects import cf, scf
from xdsl.ir import Block, Operation, Region

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, I64, dtype_of, shape_of
from itc_mlir.lowering.kernels.builder import Buffer, KernelBuilder, View
from itc_mlir.lowering.kernels.general.copies import copy
from itc_mlir.lowering.kernels.general.linalg_ops import operand_view
from itc_mlir.lowering.kernels.plan import Bind, Jump, Launch
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.support.sizes import Dim, is_room

ControlOp = scf.IfOp | scf.WhileOp | cf.AssertOp | itc.BindSizeOp


class ControlFlow:
    def __init__(self, planner: KernelPlanner, plan_block: Callable[[Block], Operation]) -> None:
        """`plan_block` plans the ops of a block, and gives its terminator."""
        self._planner, self._plan_block = planner, plan_block

    def plan(self, op: ControlOp) -> None:
        planner = self._planner
        match op:
            case scf.IfOp():
                self._branch(op)
            case scf.WhileOp():
                self._loop(op)
            case cf.AssertOp():
                planner.launch("check", (1,), _check, operand_view(op.arg, planner), op.msg.data)
                planner.stop_if_failed()
            case itc.BindSizeOp():
                count = View.allocate((), I64)
                planner.launch("count", (1,), _limit, planner.view(op.count), op.bound, count)
                planner.launches.append(Launch.of(Bind(op.symbol), [count.buffer]))
                if is_room(str(op.bound)):
                    planner.stop_if_failed()

    def _branch(self, op: scf.IfOp) -> None:
        results = [self._planner.allocate(result) for result in op.results]
        to_else = self._jump(unless=operand_view(op.cond, self._planner))
        self._assign(results, self._region(op.true_region, []))
        to_end = self._jump()
        self._aim(to_else)
        self._assign(results, self._region(op.false_region, []))
        self._aim(to_end)

    def _loop(self, op: scf.WhileOp) -> None:
        carried = [View.allocate(shape_of(value), dtype_of(value)) for value in op.arguments]
        self._assign(carried, [operand_view(value, self._planner) for value in op.arguments])
        start = len(self._planner.launches)
        goes_on, *passed = self._region(op.before_region, carried)
        to_end = self._jump(unless=goes_on)
        self._assign(carried, self._region(op.after_region, passed, passed == carried))
        self._aim(self._jump(), start)
        self._aim(to_end)
        for result, view in zip(op.results, passed, strict=True):
            self._planner.alias(result, view)

    def _region(self, region: Region, arguments: Sequence[View], owns: bool = False) -> list[View]:
        """A region that `owns` its arguments may update them in place."""
        if not region.blocks:
            return []
        planner, outside = self._planner, self._planner.copies
        # What the region rearranges is not there when it has not run.
        planner.copies = defaultdict(dict, {key: dict(made) for key, made in outside.items()})
        for argument, view in zip(region.block.args, arguments, strict=True):
            (planner.own if owns else planner.alias)(argument, view)
        terminator = self._plan_block(region.block)
        planner.copies, planner.covered = outside, [terminator]
        return [operand_view(value, planner) for value in terminator.operands]

    def _assign(self, targets: Sequence[View], sources: Sequence[View]) -> None:
        """All at once, since a loop may swap what it carries."""
        moves = [pair for pair in zip(sources, targets, strict=True) if pair[0] is not pair[1]]
        written = {target.buffer for _, target in moves}
        safe = [self._stored(x) if x.buffer in written else x for x, _ in moves]
        for source, (_, target) in zip(safe, moves, strict=True):
            copy(self._planner, source, target)

    def _stored(self, view: View) -> View:
        return copy(self._planner, view, View.allocate(view.shape, view.dtype))

    def _jump(self, unless: View | None = None) -> int:
        """Its step's number, by which `_aim` gives it a destination."""
        buffers = list[Buffer]()
        if unless is not None:
            buffer = unless.buffer
            is_alone = buffer.size == 1 and buffer.dtype == BOOL and not buffer.is_constant
            buffers.append(buffer if is_alone else self._stored(unless).buffer)
        self._planner.launches.append(Launch.of(Jump(1), buffers))
        return len(self._planner.launches) - 1

    def _aim(self, jump: int, destination: int | None = None) -> None:
        """By default at the next step to be planned."""
        steps = self._planner.launches
        distance = (len(steps) if destination is None else destination) - jump
        steps[jump] = Launch.of(Jump(distance), steps[jump].buffers)


def _check(k: KernelBuilder, condition: View, message: str) -> None:
    k.require(k.load(condition), message)


def _limit(k: KernelBuilder, count: View, bound: Dim, result: View) -> None:
    """A run that fails here goes on with size 0, so that it stays within its buffers.

    One that is out of room stops, and leaves the size for its caller to read.
    """
    value = k.load(count)
    is_valid = (value >= 0) & (value <= k.number(bound))
    k.require(is_valid, f"itc.bind_size: a size is not between 0 and {bound}")
    k.store(value if is_room(str(bound)) else k.select(is_valid, value, 0), result)
