"""From a module at any stage to a program that the runtime can load."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from xdsl.dialects.builtin import ModuleOp, TensorType

from itc_mlir.compiler.backend.arena import Lifetime, plan_arena, stacking
from itc_mlir.compiler.backend.objects import building
from itc_mlir.compiler.backend.search import search_tilings
from itc_mlir.dialects.itc import ParameterOp
from itc_mlir.dialects.module import multiplies_bf16
from itc_mlir.dialects.origin import origins_at
from itc_mlir.dialects.types import dtype_of, shape_of
from itc_mlir.lowering.kernels import plan_kernels, write_plan
from itc_mlir.lowering.kernels.builder import Buffer
from itc_mlir.lowering.kernels.choices import Choices
from itc_mlir.lowering.kernels.plan import Bind, Jump, Launch, Plan
from itc_mlir.lowering.llvm.assembly import TableRow, scheduler_object, table_object, whole_module
from itc_mlir.lowering.llvm.sizes import Layout, checks
from itc_mlir.runtime import Executable, TensorSpec
from itc_mlir.runtime.memory import Bytes, PackedWeights
from itc_mlir.runtime.program import Program, Step
from itc_mlir.runtime.threads import thread_count
from itc_mlir.support.collector import collecting_late
from itc_mlir.support.sizes import Axes, describe_condition, parse_dim
from itc_mlir.support.targets import Target, resolve_target
from itc_mlir.transforms.driver import release_weight


def compile_native(
    module: ModuleOp,
    *,
    target: str | None = None,
    threads: int | None = None,
    weights: PackedWeights | None = None,
    search: bool = False,
    in_place: bool = False,
    cache: bool = True,
    consume: bool = False,
    show: Callable[[ModuleOp], None] | None = None,
) -> Executable:
    """Compile a module, which may be changed. Variants of a model may share their `weights`.

    With `in_place`, the code writes the results marked `itc.updates` over the caller's arguments.
    With `cache`, each kernel's object code is kept on disk. With `consume`, the module loses
    its weights, so that each is freed as soon as it has been packed. `show` gets the plan, as a
    module at the loop stage, before any code is built from it.
    """
    resolved, count = resolve_target(target, multiplies_bf16(module)), thread_count(threads)
    store = weights or PackedWeights()

    def build(source: ModuleOp, choices: Choices) -> Executable:
        with collecting_late():
            plan = plan_kernels(source, resolved, count, choices, in_place)
            if show and not choices.rank:
                write_plan(plan, written := source.clone(), resolved, count, in_place)
                show(written)
            for op in source.walk() if consume else ():
                if isinstance(op, ParameterOp):
                    release_weight(op)
            return Executable(build_program(plan, resolved, count, store, cache), count)

    if search:
        return search_tilings(lambda choices: build(module.clone(), choices), cache)
    return build(module, Choices())


def build_program(
    plan: Plan, target: Target, threads: int, weights: PackedWeights, cache: bool = False
) -> Program:
    constants, temporaries, axes = plan.constants, plan.temporaries, plan.axes
    with building(plan.kernels, target, cache) as finish:
        placed, sizes = list[tuple[str, Bytes]](), [buffer.bytes for buffer in constants]
        for buffer, held in zip(
            constants, weights.place(map(Buffer.read, constants), sizes), strict=True
        ):
            buffer.move_to(held[1])
            placed.append(held)
        objects = finish()
    order = [*plan.inputs, *plan.outputs, *axes.example, *axes.bounds, *constants, *temporaries]
    slots = {item: slot for slot, item in enumerate(order)}
    failures, rows = list[str](), list[TableRow]()
    for launch in plan.launches:
        buffers = [slots[buffer] for buffer in launch.buffers]
        if isinstance(launch.kernel, Jump):
            rows.append(TableRow(None, [launch.kernel.distance, *(buffers or [-1])], 0))
        elif isinstance(launch.kernel, Bind):
            rows.append(TableRow(None, [*buffers, slots[launch.kernel.symbol]], 1))
        else:
            kernel = objects[launch.kernel].llvm
            sizes = [slots[name] for name in kernel.symbols]
            rows.append(TableRow(kernel, [*buffers, len(failures), *sizes], launch.tasks))
            failures += (_placed(message, launch) for message in kernel.failures)
    code = {made.llvm.symbol: made.code for made in map(objects.__getitem__, plan.kernels)}
    lifetimes = _lifetimes(temporaries, plan.launches, axes)
    (offsets, arena_bytes), layout = plan_arena(lifetimes), None
    needs = dict.fromkeys(row.kernel.scratch_bytes for row in rows if row.kernel)
    scratch = [axes.largest(parse_dim(text)) for text in needs]
    if axes:
        stacked = stacking(lifetimes, offsets).items()
        layout = Layout(
            axes,
            first_size=len(plan.inputs) + len(plan.outputs),
            first_buffer=len(order) - len(temporaries),
            buffers=[(n, axes.largest(temporaries[n].bytes), below) for n, below in stacked],
            others=[axes.largest(buffer.bytes) for buffer in (*plan.inputs, *plan.outputs)],
            scratch=scratch,
            first_failure=len(failures) + 1,
        )
        failures += map(describe_condition, checks(axes))
        offsets, arena_bytes, scratch = [0] * len(offsets), 0, []
    return Program(
        code=(scheduler_object(target), table_object(rows, layout, target), *code.values()),
        llvm_ir=zlib.compress(whole_module(rows, layout, target).encode(), level=1),
        target=target,
        threads=threads,
        inputs=_specs(plan.inputs.values()),
        outputs=_specs(plan.outputs.values()),
        constants=tuple(data for _, data in placed),
        digests=tuple(digest for digest, _ in placed),
        arena_offsets=tuple(offsets),
        arena_bytes=arena_bytes,
        scratch_bytes=max(scratch, default=0),
        failures=tuple(failures),
        steps=tuple(_step(launch, axes) for launch in plan.launches),
        axes=axes,
    )


def _placed(failure: str, launch: Launch) -> str:
    """A kernel that several layers share cannot name the one that failed, but its launch can."""
    op, _, reason = failure.partition(": ")
    place = next(filter(None, map(str, origins_at(launch.location))), "")
    return f"{op} at {place}: {reason}" if place and reason and " " not in op else failure


def _lifetimes(buffers: Sequence[Buffer], launches: Sequence[Launch], axes: Axes) -> list[Lifetime]:
    steps = defaultdict[Buffer, list[int]](list)
    for step, launch in enumerate(launches):
        for buffer in launch.buffers:
            steps[buffer].append(step)
        if isinstance(launch.kernel, Jump) and (start := step + launch.kernel.distance) <= step:
            # What a loop reads from before it must last for the next round.
            for used in steps.values():
                used += [step] if used[0] < start <= used[-1] else []
    return [Lifetime(axes.typical(b.bytes), steps[b][0], steps[b][-1]) for b in buffers]


def _specs(types: Iterable[TensorType]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(shape_of(type_), dtype_of(type_)) for type_ in types)


def _step(launch: Launch, axes: Axes) -> Step:
    work, traffic = launch.multiply_adds, _bytes_touched(launch, axes)
    return Step(
        kernel=launch.name,
        modules=tuple(dict.fromkeys(o.module for o in origins_at(launch.location) if o.module)),
        tasks=launch.tasks,
        multiply_adds=axes.typical(work),
        integer=launch.integer,
        bytes=axes.typical(traffic),
        varying=(str(work), str(traffic)) if axes else None,
    )


def _bytes_touched(launch: Launch, axes: Axes) -> int:
    """Whole buffers, except that a lookup reads no more of its table than it writes."""
    if launch.multiply_adds:
        return sum(buffer.bytes for buffer in launch.buffers)
    tensors = (buffer.bytes for buffer in launch.buffers if not buffer.is_constant)
    largest = max(tensors, key=axes.typical, default=0)
    return sum(min(buffer.bytes, largest, key=axes.typical) for buffer in launch.buffers)
