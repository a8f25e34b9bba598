"""From a module to machine code."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.backends.native import PackedWeights, compile_native
from itc_mlir.compiler.quantizer import Quantizer
from itc_mlir.dialects import itc
from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.types import Array
from itc_mlir.pipeline import run_pipeline
from itc_mlir.runtime import Executable

_BYTES_WORTH_COLLECTING = 4 << 20


@dataclass(frozen=True)
class Builder:
    """Builds every variant of one model, with the same options and the same packed weights."""

    threads: int | None
    target: str | None
    weights: PackedWeights = field(default_factory=PackedWeights)
    quantizer: Quantizer | None = None
    search: bool = False

    def build(self, module: ModuleOp, example: Sequence[Array] | None = None) -> Executable:
        """Consumes the module. A quantized one is measured on `example` if there is no data."""
        if self.quantizer:
            return self.quantizer.build(module, example, self._generate)
        return self._generate(module)

    def _generate(self, module: ModuleOp) -> Executable:
        if _has_itc_computation(module):
            run_pipeline(module, "default-pipeline")
        return compile_native(
            module,
            target=self.target,
            threads=self.threads,
            weights=self.weights,
            search=self.search,
        )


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
