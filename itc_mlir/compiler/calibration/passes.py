"""The steps of quantization as passes, which take their data from files."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass


def _entry() -> ModuleType:
    """itc-opt imports every pass to list its flags, and must start quickly."""
    return import_module("itc_mlir.compiler.calibration.entry")


@dataclass(frozen=True)
class Calibrate(ModulePass):
    """Run the module on data, and save statistics of its layers' inputs. It changes nothing."""

    name = "calibrate"

    data: str
    """A .npy or .npz file with each input's samples joined along its first axis."""
    output: str
    """The calibration file to write."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _entry().calibrate(op, self.data).save(self.output)


@dataclass(frozen=True)
class Equalize(ModulePass):
    """Equalize the channels of each layer's input, as `quantize` does, but stay in float."""

    name = "equalize"

    calibration: str
    """A calibration file, or data as for `calibrate`."""
    recipe: str = "w8a8"
    """A preset, or a recipe file."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _entry().equalize(op, self.recipe, self.calibration)


@dataclass(frozen=True)
class Quantize(ModulePass):
    """Simplify, then put quantize and dequantize ops around convolutions and linears."""

    name = "quantize"

    recipe: str = "w8a8"
    """A preset, or a recipe file."""
    calibration: str | None = None
    """A calibration file, or data as for `calibrate`. The dynamic presets need none."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _entry().quantize(op, self.recipe, self.calibration)
