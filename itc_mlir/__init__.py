"""ITC, an inference compiler: PyTorch to MLIR to native CPU code.

The public functions load on first use, so that importing this package needs neither torch nor xDSL.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from itc_mlir.errors import (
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
    from itc_mlir.accelerating import accelerate
    from itc_mlir.analysis.comparing.entry import compare
    from itc_mlir.analysis.profiling.entry import profile
    from itc_mlir.analysis.report import save_report
    from itc_mlir.analysis.tuning.entry import tune
    from itc_mlir.calibration.entry import calibrate, quantize
    from itc_mlir.compiler import CompiledModel, compile, export
    from itc_mlir.extensions import load_plugin
    from itc_mlir.formats.encodings.applying import apply_encodings
    from itc_mlir.formats.encodings.overriding import override_ranges
    from itc_mlir.formats.onnx.importing import import_onnx
    from itc_mlir.frontend import import_torch
    from itc_mlir.interpreter import interpret
    from itc_mlir.llm import compile_llm
    from itc_mlir.pipeline import run_pipeline
    from itc_mlir.remarking import remarks
    from itc_mlir.storage import load, save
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
    "export",
    "import_onnx",
    "import_torch",
    "interpret",
    "load",
    "load_plugin",
    "override_ranges",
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
    "CompiledModel": "compiler",
    "Recipe": "transforms.quantization.recipe",
    "accelerate": "accelerating",
    "apply_encodings": "formats.encodings.applying",
    "calibrate": "calibration.entry",
    "compare": "analysis.comparing.entry",
    "compile": "compiler",
    "compile_llm": "llm",
    "export": "compiler",
    "import_onnx": "formats.onnx.importing",
    "import_torch": "frontend",
    "interpret": "interpreter",
    "load": "storage",
    "load_plugin": "extensions",
    "override_ranges": "formats.encodings.overriding",
    "profile": "analysis.profiling.entry",
    "quantize": "calibration.entry",
    "remarks": "remarking",
    "run_pipeline": "pipeline",
    "save": "storage",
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
