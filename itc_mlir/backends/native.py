"""From a module at any stage to a program that the runtime can load."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import ModuleOp, TensorType

from itc_mlir.backends.arena import Lifetime, plan_arena
from itc_mlir.backends.llvm.assembly import TableRow, scheduler_object, table_object, whole_module
from itc_mlir.backends.objects import building
from itc_mlir.backends.search import search_tilings
from itc_mlir.collector import collecting_late
from itc_mlir.dialects.origin import origins_at
from itc_mlir.dialects.types import dtype_of, shape_of
from itc_mlir.lowering.kernels import plan_kernels
from itc_mlir.lowering.kernels.builder import Buffer
from itc_mlir.lowering.kernels.choices import Choices
from itc_mlir.lowering.kernels.plan import Launch, Plan
from itc_mlir.runtime import Executable, TensorSpec
from itc_mlir.runtime.memory import PackedWeights
from itc_mlir.runtime.program import Program, Step
from itc_mlir.runtime.threads import thread_count
from itc_mlir.targets import Target, resolve_target

__all__ = ["PackedWeights", "build_program", "compile_native"]


def compile_native(
    module: ModuleOp,
    *,
    target: str | None = None,
    threads: int | None = None,
    weights: PackedWeights | None = None,
    search: bool = False,
    in_place: bool = False,
    cache: bool = True,
) -> Executable:
    """Compile a module, which may be changed. Variants of a model may share their `weights`.

    With `in_place`, the code writes the results marked `itc.updates` over the caller's arguments.
    With `cache`, each kernel's object code is kept on disk.
    """
    resolved, count = resolve_target(target), thread_count(threads)
    store = weights or PackedWeights()

    def build(source: ModuleOp, choices: Choices) -> Executable:
        with collecting_late():
            plan = plan_kernels(source, resolved, count, choices, in_place)
            return Executable(build_program(plan, resolved, count, store, cache), count)

    if search:
        return search_tilings(lambda choices: build(module.clone(), choices))
    return build(module, Choices())


def build_program(
    plan: Plan, target: Target, threads: int, weights: PackedWeights, cache: bool = False
) -> Program:
    constants, temporaries = plan.constants, plan.temporaries
    with building(plan.kernels, target, cache) as finish:
        placed = weights.place(map(Buffer.read, constants), [buffer.bytes for buffer in constants])
        objects = finish()
    order = [*plan.inputs, *plan.outputs, *constants, *temporaries]
    slots = {buffer: slot for slot, buffer in enumerate(order)}
    failures, rows = list[str](), list[TableRow]()
    for launch in plan.launches:
        kernel = objects[launch.kernel].llvm
        arguments = [*map(slots.__getitem__, launch.buffers), len(failures)]
        rows.append(TableRow(kernel, arguments, launch.tasks))
        failures += (_placed(message, launch) for message in kernel.failures)
    code = {made.llvm.symbol: made.code for made in map(objects.__getitem__, plan.kernels)}
    offsets, arena_bytes = plan_arena(_lifetimes(temporaries, plan.launches))
    return Program(
        code=(scheduler_object(target), table_object(rows, target), *code.values()),
        llvm_ir=zlib.compress(whole_module(rows, target).encode(), level=1),
        target=target,
        threads=threads,
        inputs=_specs(plan.inputs.values()),
        outputs=_specs(plan.outputs.values()),
        constants=tuple(data for _, data in placed),
        digests=tuple(digest for digest, _ in placed),
        arena_offsets=tuple(offsets),
        arena_bytes=arena_bytes,
        scratch_bytes=max((row.kernel.scratch_bytes for row in rows), default=0),
        failures=tuple(failures),
        steps=tuple(map(_step, plan.launches)),
    )


def _placed(failure: str, launch: Launch) -> str:
    """A kernel that several layers share cannot name the one that failed, but its launch can."""
    op, _, reason = failure.partition(": ")
    place = next(filter(None, map(str, origins_at(launch.location))), "")
    return f"{op} at {place}: {reason}" if place and reason and " " not in op else failure


def _lifetimes(buffers: Sequence[Buffer], launches: Sequence[Launch]) -> list[Lifetime]:
    steps = defaultdict[Buffer, list[int]](list)
    for step, launch in enumerate(launches):
        for buffer in launch.buffers:
            steps[buffer].append(step)
    return [Lifetime(buffer.bytes, steps[buffer][0], steps[buffer][-1]) for buffer in buffers]


def _specs(types: Iterable[TensorType]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(shape_of(type_), dtype_of(type_)) for type_ in types)


def _step(launch: Launch) -> Step:
    return Step(
        kernel=launch.name,
        modules=tuple(dict.fromkeys(o.module for o in origins_at(launch.location) if o.module)),
        tasks=launch.tasks,
        multiply_adds=launch.multiply_adds,
        integer=launch.integer,
        bytes=_bytes_touched(launch),
    )


def _bytes_touched(launch: Launch) -> int:
    """Whole buffers, except that a lookup reads no more of its table than it writes."""
    if launch.multiply_adds:
        return sum(buffer.bytes for buffer in launch.buffers)
    largest_tensor = max((b.bytes for b in launch.buffers if not b.is_constant), default=0)
    return sum(min(buffer.bytes, largest_tensor) for buffer in launch.buffers)
