"""What `itc.compile` does with a module."""

from typing import Any

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.model import CompiledModule
from itc_mlir.dialects.module import input_names, require_weights
from itc_mlir.dialects.varying import axes_of
from itc_mlir.ir import storage
from itc_mlir.runtime.signature import in_order
from itc_mlir.support.arrays import as_array
from itc_mlir.support.errors import InputError


def compile_module(
    module: ModuleOp, args: Any, kwargs: Any, driver: Driver, dynamic: Any
) -> CompiledModule:
    if dynamic not in (None, False) and not axes_of(module):
        raise InputError(
            "a module's shapes are settled by its import: pass dynamic= to import_torch"
        )
    if kwargs:
        args = tuple(in_order(input_names(module), args or (), kwargs))
    storage.verify(module)
    require_weights(module)
    example = list(map(as_array, args)) if driver.quantization and isinstance(args, tuple) else None
    with driver.working():
        executable = driver.build(module.clone(), example)
    return CompiledModule(executable, input_names(module), driver.report)
