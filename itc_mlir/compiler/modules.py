"""What `itc.compile` does with a module."""

from functools import partial
from typing import Any

from xdsl.dialects.builtin import DYNAMIC_INDEX, ModuleOp

from itc_mlir.compiler import onnx_runtime
from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.made_up import trial_run, trial_specs
from itc_mlir.compiler.model import CompiledModule
from itc_mlir.compiler.pipeline import legalize_if_needed, run_pipeline
from itc_mlir.compiler.rounding_check import check_against_interpreter
from itc_mlir.dialects import itc
from itc_mlir.dialects.dims import dims_attribute
from itc_mlir.dialects.module import (
    EXAMPLE_SHAPE,
    input_names,
    main_function,
    note_on,
    require_weights,
)
from itc_mlir.dialects.types import Array, shape_of
from itc_mlir.dialects.varying import axes_of
from itc_mlir.importers.provenance import unchanged_source
from itc_mlir.ir import storage
from itc_mlir.ir.interpreter import interpret
from itc_mlir.runtime import Executable
from itc_mlir.runtime.signature import in_order
from itc_mlir.support.arrays import as_array
from itc_mlir.support.errors import InputError
from itc_mlir.support.progress import progress, say
from itc_mlir.transforms.values import made_by


def compile_module(
    module: ModuleOp, args: Any, kwargs: Any, driver: Driver, dynamic: Any
) -> CompiledModule:
    is_unnamed = any(DYNAMIC_INDEX in shape_of(x) for x in main_function(module).args)
    if dynamic not in (None, False) and not is_unnamed and not axes_of(module):
        raise InputError(
            "a module's shapes are settled by its import: pass dynamic= to import_torch"
        )
    if kwargs:
        args = tuple(in_order(input_names(module), args or (), kwargs))
    storage.verify(module)
    require_weights(module)
    example = list(map(as_array, args)) if isinstance(args, tuple) else None
    with driver.working():
        main = main_function(copy := module.clone())
        if is_unnamed and example and len(example) == len(main.args):
            shapes = [dims_attribute(array.shape) for array in example]
            main.arg_attrs = note_on(main.arg_attrs, EXAMPLE_SHAPE, shapes)
        executable = driver.build(copy, example)
        if driver.verify:
            _verify(module, executable, example, driver)
    return CompiledModule(executable, input_names(module), driver.report)


def _verify(
    module: ModuleOp, executable: Executable, example: list[Array] | None, driver: Driver
) -> None:
    """The quantizer has already checked what `quantize=` made."""
    is_own_code = driver.runs_here and not driver.quantization
    if (path := unchanged_source(module)) and onnx_runtime.is_installed():
        run = executable if is_own_code else partial(interpret, module)
        with progress("Checking against ONNX Runtime"):
            if trial := trial_run(run, example, trial_specs(module), bool(axes_of(module).rooms)):
                onnx_runtime.check_against_runtime(path, module, *trial)
            else:
                say(
                    "itc: the model refuses made-up inputs, so nothing was checked against "
                    "ONNX Runtime; give example inputs to check it"
                )
    elif is_own_code and not driver.passes and _has_quantized_layers(module):
        # The code comes from the integer form, whose folded scales round differently.
        legalize_if_needed(lowered := module.clone())
        run_pipeline(lowered, "lower-quantization")
        check_against_interpreter(lowered, executable, example)


def _has_quantized_layers(module: ModuleOp) -> bool:
    layers = (op for op in module.walk() if isinstance(op, itc.WeightedOp))
    return any(made_by(op.weight, itc.DequantizeOp) for op in layers)
