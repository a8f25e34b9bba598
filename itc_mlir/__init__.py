"""ITC, an inference compiler: PyTorch to MLIR to native CPU code.

The public functions load on first use, so that importing this package needs neither torch nor xDSL.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from itc_mlir.support.errors import (
    ExecutionError,
    FallbackWarning,
    FormatError,
    InputError,
    ItcError,
    MismatchError,
    MissedTargetError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from itc_mlir.analysis.comparing.entry import compare
    from itc_mlir.analysis.profiling.entry import profile
    from itc_mlir.analysis.report import save_report
    from itc_mlir.analysis.tuning.entry import tune
    from itc_mlir.compiler.calibration.entry import calibrate, quantize
    from itc_mlir.compiler.exporting import export
    from itc_mlir.compiler.interpreting import interpret
    from itc_mlir.compiler.model import CompiledModel
    from itc_mlir.compiler.pipeline import run_pipeline
    from itc_mlir.exporters.encodings.applying import apply_encodings
    from itc_mlir.exporters.encodings.overriding import override_ranges
    from itc_mlir.importers.onnx.entry import import_onnx
    from itc_mlir.importers.torch.entry import import_torch
    from itc_mlir.ir.storage import load, parse, save
    from itc_mlir.pytorch.accelerating.entry import accelerate
    from itc_mlir.pytorch.compilation import compile
    from itc_mlir.pytorch.llm import compile_llm
    from itc_mlir.pytorch.pipelines.entry import compile_pipeline
    from itc_mlir.support.extensions import load_plugin
    from itc_mlir.support.remarking import remarks
    from itc_mlir.transforms.quantization.calibration import Calibration
    from itc_mlir.transforms.quantization.recipe import Recipe

__all__ = [
    "Calibration",
    "CompiledModel",
    "ExecutionError",
    "FallbackWarning",
    "FormatError",
    "InputError",
    "ItcError",
    "MismatchError",
    "MissedTargetError",
    "Recipe",
    "UnsupportedError",
    "accelerate",
    "apply_encodings",
    "calibrate",
    "compare",
    "compile",
    "compile_llm",
    "compile_pipeline",
    "export",
    "import_onnx",
    "import_torch",
    "interpret",
    "load",
    "load_plugin",
    "override_ranges",
    "parse",
    "profile",
    "quantize",
    "remarks",
    "run_pipeline",
    "save",
    "save_report",
    "tune",
]

# No submodule may be named like one of these: importing it would replace the function.
_HOME_OF = {
    "Calibration": "transforms.quantization.calibration",
    "CompiledModel": "compiler.model",
    "Recipe": "transforms.quantization.recipe",
    "accelerate": "pytorch.accelerating.entry",
    "apply_encodings": "exporters.encodings.applying",
    "calibrate": "compiler.calibration.entry",
    "compare": "analysis.comparing.entry",
    "compile": "pytorch.compilation",
    "compile_llm": "pytorch.llm",
    "compile_pipeline": "pytorch.pipelines.entry",
    "export": "compiler.exporting",
    "import_onnx": "importers.onnx.entry",
    "import_torch": "importers.torch.entry",
    "interpret": "compiler.interpreting",
    "load": "ir.storage",
    "load_plugin": "support.extensions",
    "override_ranges": "exporters.encodings.overriding",
    "parse": "ir.storage",
    "profile": "analysis.profiling.entry",
    "quantize": "compiler.calibration.entry",
    "remarks": "support.remarking",
    "run_pipeline": "compiler.pipeline",
    "save": "ir.storage",
    "save_report": "analysis.report",
    "tune": "analysis.tuning.entry",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "runtime":
            return import_module(f"{__name__}.runtime")
        if name not in _HOME_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
