"""Measures this machine's peak multiply-add rates and memory bandwidth with microbenchmarks."""

from collections.abc import Callable
from functools import cache, reduce

import numpy as np

from itc_mlir.analysis.profiling.profiles import Peaks
from itc_mlir.compiler.backend.native import build_program
from itc_mlir.dialects.types import F32, I32, DType, Shape, tensor_type
from itc_mlir.lowering.kernels.builder import KernelBuilder, View
from itc_mlir.lowering.kernels.choices import Choices
from itc_mlir.lowering.kernels.plan import Plan
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.scalar import Element
from itc_mlir.runtime import Executable
from itc_mlir.runtime.memory import PackedWeights, allocate
from itc_mlir.runtime.timing import step_seconds
from itc_mlir.support.targets import Target

_STEPS = 50_000
_BEYOND_THE_CACHES = 256 << 20
_STREAMS = 4
_RUNS = 20
_BYTES_PER_DOT = 4


@cache
def measure_peaks(target: Target, threads: int) -> Peaks:
    """Other work can only slow a run down, so the fastest one counts."""
    steps = _BEYOND_THE_CACHES // (threads * _STREAMS * target.vector_bytes)
    shape = (threads, _STREAMS, steps, target.lanes)
    memory = allocate(F32.itemsize * int(np.prod(shape))).view(F32).reshape(shape)
    memory.fill(1)  # Untouched pages would all be the system's one page of zeros.

    def seconds(body: Callable[[KernelBuilder, View], None]) -> float:
        executable = _compiled(body, target, threads, shape)
        return float(step_seconds(executable, [memory], _RUNS).min())

    products = threads * _STEPS * _accumulators(target) * target.lanes
    return Peaks(
        products / seconds(_multiply_floats),
        products * _BYTES_PER_DOT / seconds(_multiply_bytes),
        memory.nbytes / seconds(_read),
    )


def _compiled(
    body: Callable[[KernelBuilder, View], None], target: Target, threads: int, shape: Shape
) -> Executable:
    """A program of one kernel, in which each task gets one row of the input."""
    planner, memory = KernelPlanner(target, threads, Choices()), View.allocate(shape, F32)
    planner.launch("probe", (threads,), body, memory)
    plan = Plan({memory.buffer: tensor_type(shape, F32)}, {}, planner.launches)
    return Executable(build_program(plan, target, threads, PackedWeights()), threads)


def _multiply_floats(k: KernelBuilder, _: View) -> None:
    _multiply(k, F32, k.fma)


def _multiply_bytes(k: KernelBuilder, _: View) -> None:
    """The accumulator is also an operand, or LLVM could hoist most of an emulated dot product.

    Where pairs are summed in 16 bits, this leaves out the rarer widening of those sums.
    """
    kind = k.target.byte_dot or ("u8-halves" if k.target.pair_dot else "u8-small")
    _multiply(k, I32, lambda _, b, total: k.dot(kind, total, total, b))


def _accumulators(target: Target) -> int:
    """Enough to hide the latency, with registers left for the factors."""
    return target.registers * 5 // 8


def _multiply(
    k: KernelBuilder, dtype: DType, step: Callable[[Element, Element, Element], Element]
) -> None:
    """It works on the zeros of new scratch memory, so nothing is ever subnormal."""
    lanes, count = k.target.lanes, _accumulators(k.target)
    vectors = k.scratch((count, lanes), dtype)
    loaded = [k.load(vectors, row, 0, lanes=lanes) for row in range(count)]
    totals = list(map(k.variable, loaded))
    for _ in k.loop(_STEPS):
        for total in totals:
            total.value = step(loaded[0], loaded[1], total.value)
    for row, total in enumerate(totals):
        k.store(total.value, vectors, row, 0)


def _read(k: KernelBuilder, memory: View) -> None:
    lanes, streams = k.target.lanes, memory[k.task[0]]
    totals = [k.variable(k.splat(0, F32, lanes)) for _ in range(_STREAMS)]
    for position in k.loop(streams.shape[1]):
        for stream, total in enumerate(totals):
            total.value += k.load(streams, stream, position, 0, lanes=lanes)
    k.store(reduce(Element.__add__, (total.value for total in totals)), k.scratch([lanes], F32), 0)
