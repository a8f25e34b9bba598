"""From a module to machine code."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.backends.cache import cached
from itc_mlir.backends.native import PackedWeights, compile_native
from itc_mlir.compiler.dump import Dump
from itc_mlir.compiler.quantizer import Quantizer
from itc_mlir.dialects import itc
from itc_mlir.dialects.loop_stage import TiledFor
from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.types import Array
from itc_mlir.lowering.kernels import ConvertToKernels
from itc_mlir.pipeline import run_pass, run_pipeline
from itc_mlir.runtime import Executable
from itc_mlir.runtime.threads import fitting_threads, thread_count
from itc_mlir.targets import TARGETS, Target, missing_features, resolve_targets

_BYTES_WORTH_COLLECTING = 4 << 20


@dataclass(frozen=True)
class Driver:
    """Builds every variant of one model, with the same options and the same packed weights."""

    threads: int | None
    target: str | Sequence[str] | None
    weights: PackedWeights = field(default_factory=PackedWeights)
    quantizer: Quantizer | None = None
    search: bool = False
    cache: bool = True
    dump: Dump | None = None

    @property
    def runs_here(self) -> bool:
        return not missing_features(resolve_targets(self.target)[0])

    def build(self, module: ModuleOp, example: Sequence[Array] | None = None) -> Executable:
        """Consumes the module. A quantized one is measured on `example` if there is no data."""
        if self.dump:
            self.dump.write("imported", module)
        if self.quantizer:
            return self.quantizer.build(module, example, self._generate, self.runs_here)
        return self._generate(module)

    def _generate(self, module: ModuleOp) -> Executable:
        if self.dump and self.quantizer:
            self.dump.write("quantized", module)
        tiling = TiledFor.of(module)
        first, *others = resolve_targets(tiling.target if self.target is None else self.target)
        threads = thread_count(tiling.threads if self.threads is None else self.threads)
        programs = [self._for(t, threads, module.clone(), f".{t.name}").program for t in others]
        program = self._for(first, threads, module).program
        return Executable(program, fitting_threads(self.threads, threads), programs)

    def _for(self, target: Target, threads: int, module: ModuleOp, suffix: str = "") -> Executable:
        # The host's own entry also has the sizes of its caches.
        name = target.name if target is TARGETS[target.name] else "host"

        def generate() -> Executable:
            if optimize(module) and self.dump and not suffix:
                self.dump.write_fused_and_linalg(module)
            if self.dump:
                lowered = module.clone() if self.search else module
                run_pass(lowered, ConvertToKernels(name, threads))
                self.dump.write("kernels", lowered, suffix)
            return compile_native(
                module, target=name, threads=threads, weights=self.weights, search=self.search
            )

        if self.cache and not self.search and not self.dump:
            return cached(module, target, threads, self.weights, generate)
        return generate()


def optimize(module: ModuleOp) -> bool:
    """Run the passes that come before code generation. False if the module is past them."""
    if is_due := _has_itc_computation(module):
        run_pipeline(module, "default-pipeline")
    return is_due


def _has_itc_computation(module: ModuleOp) -> bool:
    """Weights are `itc` ops at every stage."""
    return any(
        isinstance(op, itc.ItcOp) and not isinstance(op, itc.ParameterOp | itc.ConstantOp)
        for op in main_function(module).body.ops
    )


def free_unpacked_weights(executable: Executable) -> None:
    """IR is cyclic, so the weights in a dropped module stay until the collector next runs."""
    if sum(constant.nbytes for constant in executable.program.constants) > _BYTES_WORTH_COLLECTING:
        gc.collect()
