"""ITC, an inference compiler: PyTorch to MLIR to native CPU code.

The public functions load on first use, so that importing this package needs neither torch nor xDSL.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from itc_mlir.errors import (
    ExecutionError,
    FormatError,
    InputError,
    ItcError,
    MismatchError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from itc_mlir.analysis.profiling import profile
    from itc_mlir.compiler import CompiledModel, compile, export
    from itc_mlir.frontend import import_torch
    from itc_mlir.interpreter import interpret
    from itc_mlir.llm import compile_llm
    from itc_mlir.pipeline import run_pipeline
    from itc_mlir.storage import load, save
    from itc_mlir.transforms.quantization.calibration import Calibration
    from itc_mlir.transforms.quantization.entry import calibrate, quantize
    from itc_mlir.transforms.quantization.recipe import Recipe

__all__ = [
    "Calibration",
    "CompiledModel",
    "ExecutionError",
    "FormatError",
    "InputError",
    "ItcError",
    "MismatchError",
    "Recipe",
    "UnsupportedError",
    "calibrate",
    "compile",
    "compile_llm",
    "export",
    "import_torch",
    "interpret",
    "load",
    "profile",
    "quantize",
    "run_pipeline",
    "save",
]

# No submodule may be named like one of these: importing it would replace the function.
_HOME_OF = {
    "Calibration": "transforms.quantization.calibration",
    "CompiledModel": "compiler",
    "Recipe": "transforms.quantization.recipe",
    "calibrate": "transforms.quantization.entry",
    "compile": "compiler",
    "compile_llm": "llm",
    "export": "compiler",
    "import_torch": "frontend",
    "interpret": "interpreter",
    "load": "storage",
    "profile": "analysis.profiling",
    "quantize": "transforms.quantization.entry",
    "run_pipeline": "pipeline",
    "save": "storage",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOME_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
