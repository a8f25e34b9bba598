"""From a module at any stage to a program that the runtime can load."""

import gc
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.ir import SSAValue

from itc_mlir.backends.arena import Lifetime, plan_arena
from itc_mlir.backends.llvm.assembly import LlvmModule, object_code
from itc_mlir.backends.search import search_tilings
from itc_mlir.dialects import itc
from itc_mlir.dialects.kernel import LaunchOp, byte_size
from itc_mlir.dialects.module import input_types, main_function, output_types
from itc_mlir.dialects.origin import origins
from itc_mlir.dialects.types import dtype_of, shape_of
from itc_mlir.lowering.kernels import lower_to_kernels
from itc_mlir.lowering.kernels.choices import Choices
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
) -> Executable:
    """Compile a module, which may be changed. Variants of a model may share their `weights`.

    With `in_place`, the code writes the results marked `itc.updates` over the caller's arguments.
    """
    resolved, count, store = (
        resolve_target(target),
        thread_count(threads),
        weights or PackedWeights(),
    )

    def build(source: ModuleOp, choices: Choices) -> Executable:
        with _without_collection():
            lower_to_kernels(source, resolved, count, choices, in_place)
            return Executable(build_program(source, resolved, count, store), count)

    if search:
        return search_tilings(lambda choices: build(module.clone(), choices))
    return build(module, Choices())


@contextmanager
def _without_collection() -> Iterator[None]:
    """Generating kernels frees next to nothing, and the collector's passes over it take a third."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def build_program(
    module: ModuleOp, target: Target, threads: int, weights: PackedWeights
) -> Program:
    """Compile a valid module that is at the loop stage."""
    main = main_function(module)
    launches, parameters, temporaries, results = _read_main(main)
    order = [*main.args, *results, *(op.result for op in parameters), *temporaries]
    slots = {buffer: slot for slot, buffer in enumerate(order)}
    kernels = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}
    code = LlvmModule(target)
    for launch in launches:
        kernel = kernels[launch.callee.string_value()]
        code.add_step(kernel, [slots[buffer] for buffer in launch.buffers], launch.tasks.value.data)
    placed = weights.place({op.weight.data.digest: op.array for op in parameters})
    offsets, arena_bytes = plan_arena(_lifetimes(temporaries, launches))
    text = code.text()
    return Program(
        code=(object_code(text, target),),
        llvm_ir=zlib.compress(text.encode(), level=1),
        target=target,
        threads=threads,
        inputs=_specs(input_types(module)),
        outputs=_specs(output_types(module)),
        constants=tuple(placed[op.weight.data.digest] for op in parameters),
        digests=tuple(op.weight.data.digest for op in parameters),
        arena_offsets=tuple(offsets),
        arena_bytes=arena_bytes,
        scratch_bytes=code.scratch_bytes,
        failures=tuple(code.failures),
        steps=tuple(map(_step, launches)),
    )


def _read_main(
    main: func.FuncOp,
) -> tuple[list[LaunchOp], list[itc.ParameterOp], list[SSAValue], list[SSAValue]]:
    """The launches, the constants, the buffers for the arena, and the buffers that are returned."""
    *ops, terminator = main.body.ops
    allocated = [op.memref for op in ops if isinstance(op, memref.AllocOp)]
    results = list(terminator.operands)
    returned = set(results)
    return (
        [op for op in ops if isinstance(op, LaunchOp)],
        [op for op in ops if isinstance(op, itc.ParameterOp)],
        [buffer for buffer in allocated if buffer not in returned],
        results,
    )


def _lifetimes(buffers: Sequence[SSAValue], launches: Sequence[LaunchOp]) -> list[Lifetime]:
    step_of = {launch: step for step, launch in enumerate(launches)}
    lifetimes: list[Lifetime] = []
    for buffer in buffers:
        steps = [
            step_of[use.operation] for use in buffer.uses if isinstance(use.operation, LaunchOp)
        ]
        lifetimes.append(Lifetime(byte_size(buffer), min(steps, default=0), max(steps, default=0)))
    return lifetimes


def _specs(types: Sequence[TensorType]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(shape_of(type_), dtype_of(type_)) for type_ in types)


def _step(launch: LaunchOp) -> Step:
    return Step(
        kernel=launch.callee.string_value(),
        modules=tuple(dict.fromkeys(origin.module for origin in origins(launch) if origin.module)),
        tasks=launch.tasks.value.data,
        multiply_adds=0 if launch.multiply_adds is None else launch.multiply_adds.value.data,
        integer=launch.integer is not None,
        bytes=_bytes_touched(launch),
    )


def _bytes_touched(launch: LaunchOp) -> int:
    """Whole buffers, except that a lookup reads no more of its table than it writes."""
    sizes = [(byte_size(b), isinstance(b.owner, itc.ParameterOp)) for b in launch.buffers]
    if launch.multiply_adds is not None:
        return sum(size for size, _ in sizes)
    largest_tensor = max((size for size, is_constant in sizes if not is_constant), default=0)
    return sum(min(size, largest_tensor) for size, _ in sizes)
