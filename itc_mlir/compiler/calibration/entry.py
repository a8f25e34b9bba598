"""`itc.calibrate` and `itc.quantize`."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.compiler.calibration.collecting import collect
from itc_mlir.compiler.calibration.float_program import FloatProgram
from itc_mlir.compiler.pipeline import raise_if_needed
from itc_mlir.compiler.settings import Settings
from itc_mlir.dialects import itc
from itc_mlir.dialects.module import main_function, require_weights
from itc_mlir.dialects.origin import describe
from itc_mlir.ir import storage
from itc_mlir.support.errors import InputError
from itc_mlir.transforms.quantization.annotation import annotate, apply_equalization
from itc_mlir.transforms.quantization.calibration import (
    Calibration,
    require_same_weights,
    weight_digests,
)
from itc_mlir.transforms.quantization.layers import find_layers
from itc_mlir.transforms.quantization.plan import Plan
from itc_mlir.transforms.quantization.planning import Planner
from itc_mlir.transforms.quantization.recipe import Recipe, RecipeLike, as_recipe
from itc_mlir.transforms.quantization.samples import is_array_file
from itc_mlir.transforms.simplify import Simplify


def calibrate(
    module: ModuleOp, data: Any, *, threads: int | None = None, cache: bool = True
) -> Calibration:
    """Run a float module on `data`, an iterable of inputs. The module is not changed.

    Pass the result, or the path that it was saved to, wherever calibration data is asked for.
    `threads` and `cache` are as for `itc.compile`.
    """
    collected = collect(simplified(module), data, Settings(threads, cache=cache))
    return replace(collected, _weights=weight_digests(module))


def quantize(
    module: ModuleOp,
    recipe: RecipeLike = "w8a8",
    calibration: Any = None,
    *,
    threads: int | None = None,
    cache: bool = True,
) -> None:
    """Put quantize and dequantize ops around a float module's layers, in place.

    `recipe` is a preset's name, a Recipe or a recipe file's path. `calibration` is an iterable of
    inputs, a Calibration or its file's path. Compiling or lowering then gives integer layers.
    `threads` and `cache` apply to calibrating, and are as for `itc.compile`.
    """
    _rewrite(module, as_recipe(recipe), calibration, Settings(threads, cache=cache), annotate)


def equalize(module: ModuleOp, recipe: RecipeLike, calibration: Any) -> None:
    _rewrite(module, as_recipe(recipe), calibration, Settings(), apply_equalization)


def _rewrite(
    module: ModuleOp,
    recipe: Recipe,
    calibration: Any,
    settings: Settings,
    apply: Callable[[ModuleOp, Plan], None],
) -> None:
    copy, calibration = simplified(module), checked_if_saved(calibration, module)
    apply(copy, Planner(as_calibration(copy, recipe, calibration, settings)).plan(copy, recipe))
    # The caller's module changes only once nothing can fail.
    for op in list(module.ops):
        module.body.block.erase_op(op)
    module.body.block.add_ops([copy.body.block.detach_op(op) for op in list(copy.ops)])


def simplified(module: ModuleOp) -> ModuleOp:
    """A copy in the form that every step of quantization starts from."""
    if not isinstance(module, ModuleOp):
        raise InputError(
            f"expected a module, not {type(module).__name__}; itc.import_torch makes one"
        )
    storage.verify(module)
    require_weights(module)
    *ops, _ = main_function(module).body.ops
    for op in ops:
        if op.dialect_name() == "kernel" or isinstance(op, itc.FusedOp):
            raise InputError(f"quantize before fusing and lowering: the module has {describe(op)}")
        if isinstance(op, itc.ScaledOp | itc.DynamicQuantizeOp):
            raise InputError(f"the module is quantized already: it has {describe(op)}")
    raise_if_needed(copy := module.clone())
    Simplify().apply(Context(), copy)
    return copy


def checked_if_saved(calibration: Any, module: ModuleOp) -> Any:
    """Check a Calibration, or its file, against the module's weights. Return data unchanged."""
    if isinstance(calibration, str | os.PathLike) and not is_array_file(calibration):
        calibration = Calibration.load(calibration)
    if isinstance(calibration, Calibration):
        require_same_weights(calibration, module)
    return calibration


def as_calibration(
    module: ModuleOp,
    recipe: Recipe,
    calibration: Any,
    settings: Settings,
    program: FloatProgram | None = None,
) -> Calibration | None:
    """Calibrate on data, or pass a Calibration through. The recipe is checked first."""
    recipe.check_against(find_layers(module))
    if calibration is None or isinstance(calibration, Calibration):
        return calibration
    return collect(module, calibration, settings, program)
