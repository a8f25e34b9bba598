"""Compiles a float module so that it also returns the inputs of its layers, called taps.

A large model is split into stages that run in turn, so that only one stage's taps are in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue

from itc_mlir.compiler.backend.native import compile_native
from itc_mlir.compiler.settings import Settings
from itc_mlir.dialects import itc
from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.strided import ViewOp
from itc_mlir.dialects.types import F32, Array, shape_of
from itc_mlir.dialects.varying import axes_of, state_axes
from itc_mlir.ir.storage import new_context
from itc_mlir.runtime import Executable
from itc_mlir.runtime.program import Program
from itc_mlir.support.sizes import Axes
from itc_mlir.transforms.default_pipeline import FuseAndLayOut
from itc_mlir.transforms.quantization.layers import find_layers
from itc_mlir.transforms.values import size_of

STAGE_BYTES = 128 << 20
"""A stage ends once it has this much to hand out, so that a model's depth takes no memory."""

_FREE = ViewOp | itc.ConstantOp | itc.ParameterOp | itc.ArangeOp
"""Every stage has its own copies of these. Passing a broadcast mask on would store all of it."""


class Tap(NamedTuple):
    """A layer's input, returned channels-last because kernels already store it that way."""

    value: SSAValue
    is_image: bool

    @classmethod
    def of(cls, op: itc.WeightedOp) -> "Tap":
        return cls(op.input, isinstance(op, itc.ConvOp))


@dataclass(frozen=True, eq=False)
class _Stage:
    program: Program
    reads: list[SSAValue]
    gives: list[SSAValue]
    """Results of the module, and what later stages read. The taps follow them."""
    taps: list[Tap]


class FloatProgram:
    """Runs a simplified module, which it does not change. It compiles on the first call."""

    def __init__(
        self, module: ModuleOp, settings: Settings | None = None, with_results: bool = True
    ) -> None:
        """Of the settings, only `threads` and `cache` apply: the code is always for this CPU."""
        self._settings = settings or Settings()
        self._module, self._main = module, main_function(module)
        *self._ops, terminator = self._main.body.ops
        self._results = list(terminator.operands) if with_results else []
        self._loaded: tuple[_Stage, Executable, list[Array]] | None = None

    @property
    def has_run(self) -> bool:
        return self._loaded is not None

    def __call__(
        self, *sample: Array, observe: Callable[[dict[Tap, Array]], None] | None = None
    ) -> tuple[Array, ...]:
        """`observe` gets the taps of each stage, in memory that the next run writes over."""
        values = dict[SSAValue, Array](zip(self._main.args, sample, strict=True))
        last_reader = {value: stage for stage in self._stages for value in stage.reads}
        for stage in self._stages:
            executable, tapped = self._load(stage)
            buffers, call = executable.prepare([values[value] for value in stage.reads])
            fresh = buffers[len(buffers) - len(stage.taps) :]
            if [array.shape for array in tapped] != [array.shape for array in fresh]:
                tapped[:] = fresh
            buffers[len(buffers) - len(tapped) :] = tapped
            results = executable.run_on(buffers, call)
            values = {v: array for v, array in values.items() if last_reader.get(v) is not stage}
            values.update(zip(stage.gives, results, strict=False))
            if observe:
                observe(dict(zip(stage.taps, tapped, strict=True)))
        return tuple(values[value] for value in self._results)

    @cached_property
    def _stages(self) -> list[_Stage]:
        """Compile the stages from last to first, so that each knows which results are needed."""
        layers = {op for layer in find_layers(self._module) for op in layer.ops}
        stages, wanted = list[_Stage](), dict.fromkeys(self._results)
        axes = axes_of(self._module)
        for own, taps in reversed(list(_divided(self._ops, layers, axes))):
            gives = [value for value in wanted if value.owner in own or not stages]
            if gives or taps:
                # Only the model's own inputs are sure to tell every size.
                part, reads = _extracted(
                    self._ops, own, gives, taps, self._main.args if axes else ()
                )
                state_axes(main_function(part), axes)
                FuseAndLayOut().apply(new_context(), part)
                built = compile_native(
                    part, threads=self._settings.threads, cache=self._settings.cache
                )
                stages.insert(0, _Stage(built.program, reads, gives, taps))
                wanted = dict.fromkeys([*(value for value in wanted if value not in gives), *reads])
        return stages

    def _load(self, stage: _Stage) -> tuple[Executable, list[Array]]:
        """Only the latest stage keeps its arena and its taps' memory. Most models have just one."""
        if self._loaded is None or self._loaded[0] is not stage:
            self._loaded = stage, Executable(stage.program, self._settings.threads), []
        return self._loaded[1:]


def _divided(
    ops: Sequence[Operation], layers: set[itc.WeightedOp], axes: Axes
) -> Iterator[tuple[set[Operation], list[Tap]]]:
    """The ops and the taps of each stage. One ends before a layer, where nothing fuses anyway."""
    own, taps, seen, size = set[Operation](), list[Tap](), set[Tap](), 0
    for op in ops:
        if isinstance(op, itc.WeightedOp) and op in layers and (tap := Tap.of(op)) not in seen:
            seen.add(tap)
            taps.append(tap)
            size += axes.typical(size_of(tap.value)) * F32.itemsize
            # A size that depends on the data is known only within the stage that finds it.
            if size >= STAGE_BYTES and not axes.bounds:
                yield own, taps
                own, taps, size = set(), [], 0
        own.add(op)
    yield own, taps


def _extracted(
    ops: Sequence[Operation],
    own: set[Operation],
    gives: list[SSAValue],
    taps: list[Tap],
    also: Sequence[SSAValue],
) -> tuple[ModuleOp, list[SSAValue]]:
    """A module that computes `gives` and `taps` with its `own` ops, and the values it takes."""
    reads, needed = dict.fromkeys([*also, *gives, *(tap.value for tap in taps)]), list[Operation]()
    for op in reversed(ops):
        is_read = any(value in reads for value in op.results)
        if (op in own and (is_read or not op.results)) or (isinstance(op, _FREE) and is_read):
            needed.append(op)
            for value in op.results:
                reads.pop(value, None)
            reads.update(dict.fromkeys(itc.inputs_of(op)))
    block = Block(arg_types=[value.type for value in reads])
    copies = dict[SSAValue, SSAValue](zip(reads, block.args, strict=True))
    block.add_ops([op.clone(copies) for op in reversed(needed)])
    results = [copies[value] for value in gives]
    for value, is_image in taps:
        results.append(copies[value])
        if is_image:
            transpose = itc.TransposeOp(copies[value], (0, *range(2, len(shape_of(value))), 1))
            block.add_op(transpose)
            results[-1] = transpose.result
    block.add_op(func.ReturnOp(*results))
    signature = (block.arg_types, [result.type for result in results])
    return ModuleOp([func.FuncOp("main", signature, Region(block))]), list(reads)
