"""`itc.interpret`."""

from typing import Any

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.compiler.pipeline import legalize_if_needed, needs_legalizing
from itc_mlir.dialects.types import Array
from itc_mlir.ir import interpreter
from itc_mlir.ir.interpreter.execution import Observer
from itc_mlir.support.errors import InputError


def interpret(module: ModuleOp, *inputs: Any, observe: Observer | None = None) -> tuple[Array, ...]:
    """Run `@main` on arrays or tensors, and give its results as new arrays.

    `observe(value, array)` sees every argument and op result in turn, those inside `itc.fused`
    too. It must not write to the array, but may return another to take its place.
    """
    if not isinstance(module, ModuleOp):
        raise InputError(f"interpret takes what import_torch gives, not {type(module).__name__}")
    if needs_legalizing(module):
        legalize_if_needed(module := module.clone())
    return interpreter.interpret(module, *inputs, observe=observe)
