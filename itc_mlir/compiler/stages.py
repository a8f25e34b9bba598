"""From a module to machine code for each target."""

from functools import partial
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.compiler.backend.native import compile_native
from itc_mlir.compiler.dump import Dump
from itc_mlir.compiler.pipeline import raise_if_needed, run_pipeline
from itc_mlir.compiler.settings import Settings
from itc_mlir.dialects import itc
from itc_mlir.dialects.control import blocks_within
from itc_mlir.dialects.loop_stage import TiledFor
from itc_mlir.dialects.module import main_function
from itc_mlir.runtime import Executable
from itc_mlir.runtime.program import Program
from itc_mlir.runtime.threads import thread_count
from itc_mlir.support.progress import progress
from itc_mlir.support.targets import TARGETS, Target, resolve_targets
from itc_mlir.transforms.default_pipeline import DefaultPipeline


def generate(module: ModuleOp, settings: Settings) -> Executable:
    tiling = TiledFor.of(module)
    first, *others = resolve_targets(tiling.target if settings.target is None else settings.target)
    threads = thread_count(tiling.threads if settings.threads is None else settings.threads)
    dump = None if settings.dump_dir is None else Dump(Path(settings.dump_dir))
    if optimize(module) and dump:
        dump.write_fused_and_linalg(module)

    def program_for(target: Target, module: ModuleOp, suffix: str = "") -> Program:
        # The host's own entry also has the sizes of its caches.
        name = target.name if target is TARGETS[target.name] else "host"
        return compile_native(
            module,
            target=name,
            threads=threads,
            weights=settings.weights,
            search=settings.search,
            in_place=settings.in_place,
            cache=settings.cache,
            consume=True,
            show=dump and partial(dump.write, "kernels", suffix=suffix),
        ).program

    programs = [program_for(target, module.clone(), f".{target.name}") for target in others]
    program = program_for(first, module)
    return Executable(program, settings.threads, programs)


def optimize(module: ModuleOp, pack: bool = True) -> bool:
    """Run the passes that come before code generation. False if the module is past them."""
    raise_if_needed(module)
    if is_due := _has_itc_computation(module):
        with progress("Optimizing"):
            run_pipeline(module, DefaultPipeline(pack))
    return is_due


def _has_itc_computation(module: ModuleOp) -> bool:
    """Weights are `itc` ops at every stage."""
    return any(
        isinstance(op, itc.ItcOp) and not isinstance(op, itc.ParameterOp | itc.ConstantOp)
        for block in blocks_within(main_function(module).body.block)
        for op in block.ops
    )
