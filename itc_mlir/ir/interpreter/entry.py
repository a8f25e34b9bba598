"""Running a whole module on a caller's inputs."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.ir import SSAValue

from itc_mlir.dialects.module import input_types, is_at_loop_stage, main_function, output_types
from itc_mlir.dialects.types import Array, dtype_of, shape_of
from itc_mlir.dialects.varying import sizes_of_call
from itc_mlir.ir.interpreter.execution import Observer, run_block
from itc_mlir.ir.interpreter.threads import one_blas_thread
from itc_mlir.support.arrays import as_array, as_scalar
from itc_mlir.support.errors import InputError
from itc_mlir.support.sizes import may_be


def interpret(module: ModuleOp, *inputs: Any, observe: Observer | None = None) -> tuple[Array, ...]:
    """`itc.interpret`, for a module that is in ITC's own forms or has been legalized."""
    if is_at_loop_stage(module):
        raise InputError("the loop stage cannot be interpreted: call what itc.compile makes of it")
    block = main_function(module).body.block
    arrays = _checked_inputs(inputs, input_types(module))
    arguments: dict[SSAValue, Array] = {
        argument: array.astype(dtype_of(argument), copy=False)
        for argument, array in zip(block.args, arrays, strict=True)
    }
    sizes = sizes_of_call(module, arrays)
    with one_blas_thread():
        results = run_block(block, arguments, observe, dict(sizes))
    return tuple(
        result.astype(dtype_of(type_), order="C")
        for result, type_ in zip(results, output_types(module), strict=True)
    )


def _checked_inputs(inputs: Sequence[Any], types: Sequence[TensorType]) -> list[Array]:
    if len(inputs) != len(types):
        raise InputError(f"the model takes {len(types)} inputs, but got {len(inputs)}")
    arrays = []
    for position, (given, type_) in enumerate(zip(inputs, types, strict=True)):
        try:
            array = as_array(as_scalar(given, dtype_of(type_)))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"input {position} is not a dense tensor: {error}") from error
        if array.dtype != dtype_of(type_) or not may_be(array.shape, shape_of(type_)):
            raise InputError(
                f"input {position} must be {dtype_of(type_)} of shape {[*shape_of(type_)]}, "
                f"not {array.dtype} of shape {[*array.shape]}"
            )
        arrays.append(array)
    return arrays
