"""A model as a module: its entry point, and the types that callers see."""

from collections.abc import Sequence

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    IntegerAttr,
    MemRefType,
    ModuleOp,
    TensorType,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation

from itc_mlir.dialects.itc import ParameterOp, WeightedOp
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import BF16, dtype_of, shape_of, tensor_type
from itc_mlir.support.errors import FormatError

ELEMENT_TYPE = "itc.element_type"
"""An argument's or result's real element type, at stages whose integers have no signedness."""
UPDATES = "itc.updates"
"""Marks a result as the next value of the argument with that number, such as a cache."""


def main_function(module: ModuleOp) -> FuncOp:
    for op in module.ops:
        if isinstance(op, FuncOp) and op.sym_name.data == "main" and op.body.blocks:
            return op
    raise FormatError("the module has no function @main")


def is_at_loop_stage(module: ModuleOp) -> bool:
    """Whether `@main` takes or gives buffers instead of tensors."""
    functions = (op for op in module.ops if isinstance(op, FuncOp) and op.body.blocks)
    signatures = (op.function_type for op in functions if op.sym_name.data == "main")
    return any(isinstance(t, MemRefType) for s in signatures for t in (*s.inputs, *s.outputs))


def is_foreign(op: Operation) -> bool:
    """Whether it is an upstream op that gives a tensor, and so is one for `raise-linalg`."""
    is_upstream = op.dialect_name() in ("arith", "linalg", "math", "tensor")
    return is_upstream and any(isinstance(result.type, TensorType) for result in op.results)


def require_weights(module: ModuleOp) -> None:
    """Passes work on parameters that have no values, but running and exporting do not."""
    for op in module.walk():
        if isinstance(op, ParameterOp) and op.weight.data.array is None and op.result.first_use:
            name = op.weight.data.name
            raise FormatError(f"{describe(op)}: {name!r} has no values: no weights file has it")


def input_types(module: ModuleOp) -> list[TensorType]:
    main = main_function(module)
    return _callers_types(main.function_type.inputs.data, main.arg_attrs)


def input_names(module: ModuleOp) -> list[str]:
    """The names that the model gave its inputs. Hand-written IR may have none."""
    attributes = main_function(module).arg_attrs or ()
    return [getattr(entries.data.get("itc.name"), "data", "") for entries in attributes]


def output_types(module: ModuleOp) -> list[TensorType]:
    main = main_function(module)
    return _callers_types(main.function_type.outputs.data, main.res_attrs)


def updated_arguments(module: ModuleOp) -> dict[int, int]:
    """For each result that is marked with `UPDATES`, the number of its argument."""
    marks = (entries.data.get(UPDATES) for entries in main_function(module).res_attrs or ())
    return {n: mark.value.data for n, mark in enumerate(marks) if isinstance(mark, IntegerAttr)}


def _callers_types(
    types: Sequence[Attribute], attributes: ArrayAttr[DictionaryAttr] | None
) -> list[TensorType]:
    real = list(types)
    for position, entries in enumerate(attributes or ()):
        real[position] = entries.data.get(ELEMENT_TYPE, real[position])
    return [tensor_type(shape_of(a), dtype_of(b)) for a, b in zip(types, real, strict=True)]


def multiplies_bf16(module: ModuleOp) -> bool:
    return any(isinstance(op, WeightedOp) and dtype_of(op.input) == BF16 for op in module.walk())
