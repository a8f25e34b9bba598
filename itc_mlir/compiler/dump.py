"""The `dump_dir=` of `itc.compile`."""

from dataclasses import dataclass
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.compiler.pipeline import run_pipeline
from itc_mlir.ir.storage import save
from itc_mlir.support.errors import FormatError

_STAGES = ("imported", "quantized", "fused", "linalg", "kernels")


@dataclass(frozen=True)
class Dump:
    """Writes each stage as it is reached, so a compile that fails leaves the earlier ones."""

    folder: Path

    def write(self, stage: str, module: ModuleOp, suffix: str = "") -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FormatError(f"cannot make the folder {self.folder}: {error.strerror}") from error
        save(module, self.folder / f"{_STAGES.index(stage) + 1:02}-{stage}{suffix}.mlir")

    def write_fused_and_linalg(self, module: ModuleOp) -> None:
        """Hot ops go straight to kernels, so the whole model is in linalg only for the dump."""
        self.write("fused", module)
        lowered = module.clone()
        run_pipeline(lowered, "convert-itc-to-linalg")
        self.write("linalg", lowered)
