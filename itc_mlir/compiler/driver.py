"""The one way to machine code, for every entry point. xDSL is imported only to build something."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from itc_mlir.compiler.quantization import Quantization
from itc_mlir.compiler.settings import Settings
from itc_mlir.runtime import Executable
from itc_mlir.support.collector import collecting_late
from itc_mlir.support.progress import progress
from itc_mlir.support.targets import missing_features, resolve_targets
from itc_mlir.transforms.quantization.quality import QuantizationReport

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from itc_mlir.compiler.pipeline import Passes
    from itc_mlir.dialects.types import Array


@dataclass(frozen=True)
class Driver(Settings):
    """Builds every program of one model, with the same settings and the same packed weights."""

    quantization: Quantization | None = None
    passes: "Passes | None" = None
    """The user's, which run before any other."""

    @property
    def runs_here(self) -> bool:
        return not missing_features(resolve_targets(self.target)[0])

    @property
    def report(self) -> QuantizationReport | None:
        return self.quantization and self.quantization.report

    @contextmanager
    def working(self) -> Iterator[None]:
        """Surrounds a compile from before its trace, so that a bad option is refused at once."""
        with collecting_late(), progress("Compiling"):
            resolve_targets(self.target)
            if self.quantization:
                self.quantization.quantizer()
            yield

    def build(self, module: "ModuleOp", example: "Sequence[Array] | None" = None) -> Executable:
        """Consumes the module. A quantized one is measured on `example` if there is no data."""
        self.dump("imported", module)
        if self.passes is not None:
            from itc_mlir.compiler.pipeline import run_pipeline

            run_pipeline(module, self.passes)
        if not self.quantization:
            return self.generate(module)

        def generate(quantized: "ModuleOp") -> Executable:
            self.dump("quantized", quantized)
            return self.generate(quantized)

        return self.quantization.quantizer().build(module, example, generate, self, self.runs_here)

    def generate(self, module: "ModuleOp") -> Executable:
        """The second half of `build`, for a module that is already quantized, or is not to be."""
        from itc_mlir.compiler.stages import generate

        return generate(module, self)

    def dump(self, stage: str, module: "ModuleOp") -> None:
        if self.dump_dir is not None:
            from itc_mlir.compiler.dump import Dump

            Dump(Path(self.dump_dir)).write(stage, module)
