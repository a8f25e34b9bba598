"""The program under construction: where each tensor lives, and the launches so far."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import TypeVar

from xdsl.dialects import arith, func, memref
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    IntegerAttr,
    MemRefType,
    SymbolRefAttr,
    UnitAttr,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.constants import dense_array
from itc_mlir.dialects.kernel import LaunchOp
from itc_mlir.dialects.origin import merged_location
from itc_mlir.dialects.types import Shape, dtype_of, element_type, shape_of
from itc_mlir.errors import UnsupportedError
from itc_mlir.lowering.kernels.builder import Buffer, KernelBuilder, View
from itc_mlir.lowering.kernels.choices import Choices
from itc_mlir.targets import Target

_Option = TypeVar("_Option")
_LEAST_PARALLEL_CYCLES = 4000
"""Below this, handing work to other threads costs more than it saves."""


class KernelPlanner:
    def __init__(
        self, target: Target, threads: int, choices: Choices, arguments: Sequence[SSAValue]
    ) -> None:
        self.target, self.threads, self._choices = target, threads, choices
        self.main = Block(arg_types=[_memref_like(argument) for argument in arguments])
        self.kernels: list[func.FuncOp] = []
        self.covered: Sequence[Operation] = ()
        """The ops that the next kernels compute."""
        self.lowered: set[Operation] = set()
        self.copies = defaultdict[Buffer, dict[Hashable, View]](dict)
        """The rearranged copies of each buffer's present contents."""
        self.shared: dict[Hashable, tuple[str, list[int]]] = {}
        """The name and order of arguments of each kernel that later layers can launch again."""
        self._steps = 0
        self._views: dict[SSAValue, View] = {}
        self._owners: dict[Buffer, SSAValue | None] = {}
        self._returned: set[Buffer] = set()
        for argument, buffer in zip(arguments, self.main.args, strict=True):
            view = self._views[argument] = View.allocate(shape_of(argument), dtype_of(argument))
            view.buffer.ssa = buffer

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
        readers = (_top_level(use.operation) for use in value.uses)
        return self._owners.get(self.view(value).buffer) is value and all(
            reader in self.lowered or reader in self.covered for reader in readers
        )

    def threads_for(self, cycles: float) -> int:
        """How many threads are worth using for work that takes about that long on one."""
        return max(1, min(self.threads, int(2 * cycles / _LEAST_PARALLEL_CYCLES)))

    def choose(self, problem: object, options: Sequence[_Option]) -> _Option:
        """One of the ways to build the next kernel, which are ordered from the most promising."""
        question = f"{self.target.name}, {self.threads} threads: {problem}"
        return self._choices.pick(self._steps, question, options)

    @contextmanager
    def kernel(
        self, kind: str, grid: Shape, multiply_adds: int = 0, integer: bool = False
    ) -> Iterator[KernelBuilder]:
        """Build a kernel, and launch it with one task for each point of `grid`."""
        k = KernelBuilder(self.target, grid)
        yield k
        self.launch(self.define(kind, k), grid, k.buffers, multiply_adds, integer)

    def define(self, kind: str, k: KernelBuilder) -> str:
        name = f"{kind}_{self._steps}"
        self.kernels.append(k.finish(name))
        return name

    def launch(
        self, name: str, grid: Shape, buffers: Sequence[Buffer], multiply_adds: int, integer: bool
    ) -> None:
        properties: dict[str, Attribute] = {
            "callee": SymbolRefAttr(name),
            "tasks": IntegerAttr(prod(grid), i64),
        }
        if multiply_adds:
            properties["multiply_adds"] = IntegerAttr(multiply_adds, i64)
        if integer:
            properties["integer"] = UnitAttr()
        self._steps += 1
        operands = [self._buffer(buffer) for buffer in buffers]
        location = merged_location(self.covered)
        self.main.add_op(
            LaunchOp.create(operands=operands, properties=properties, location=location)
        )

    def hand_over(self, view: View, like: SSAValue) -> SSAValue | None:
        """Make the view's buffer an output, if it holds just the view and is no input or output."""
        buffer = view.buffer
        computed = buffer.array is None and (
            buffer.ssa is None or buffer.ssa.owner is not self.main
        )
        if (
            not computed
            or buffer in self._returned
            or view.size != buffer.size
            or not view.is_dense()
        ):
            return None
        self._returned.add(buffer)
        buffer.ssa = Rewriter.replace_value_with_new_type(self._buffer(buffer), _memref_like(like))
        return buffer.ssa

    def _buffer(self, buffer: Buffer) -> SSAValue:
        if buffer.ssa is None:
            if buffer.array is None:
                op = memref.AllocOp.get(element_type(buffer.dtype), shape=[buffer.size])
            else:
                op = itc.ParameterOp(buffer.name, buffer.array)
            self.main.add_op(op)
            buffer.ssa = op.results[0]
        return buffer.ssa


def _memref_like(value: SSAValue) -> MemRefType:
    return MemRefType(element_type(dtype_of(value)), shape_of(value))


def _top_level(op: Operation) -> Operation:
    parent = op.parent_op()
    return op if parent is None or isinstance(parent, func.FuncOp) else _top_level(parent)


def _constant_view(value: SSAValue) -> View:
    match op := value.owner:
        case itc.ParameterOp():
            return View.constant(op.array, op.weight.data.name)
        case itc.ConstantOp() | arith.ConstantOp() if isinstance(
            op.value, DenseIntOrFPElementsAttr
        ):
            return View.constant(dense_array(op.value))
    raise UnsupportedError(f"a value of type {value.type} has no place in memory")
