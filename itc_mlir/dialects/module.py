"""A model as a module: its entry point, and the types that callers see."""

from collections.abc import Sequence

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    IntegerAttr,
    MemRefType,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    TensorType,
)
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Operation

from itc_mlir.dialects.itc import ParameterOp, WeightedOp
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import BF16, dtype_of, shape_of, tensor_type
from itc_mlir.support.errors import FormatError, InputError

ELEMENT_TYPE = "itc.element_type"
"""An argument's or result's real element type, at stages whose integers have no signedness."""
EXAMPLE_SHAPE = "itc.example_shape"
"""The shape to tune for, of an argument whose sizes have no names."""
UPDATES = "itc.updates"
"""Marks a result as the next value of the argument with that number, such as a cache."""
RUNTIME_ROUNDS = "itc.runtime_rounds"
"""Marks a function in which ONNX Runtime rounds activations to 8 bits in a way of its own."""
IS_RANDOM = "itc.random"
"""Marks a function that draws random numbers, which another runtime would not repeat."""


def main_function(module: ModuleOp) -> FuncOp:
    """`@main`, or else the only public function."""
    functions = _functions(module)
    if "main" in functions:
        return functions["main"]
    public = [op for op in functions.values() if op.sym_visibility != StringAttr("private")]
    if len(public) != 1:
        listed = ", ".join(f"@{name}" for name in functions)
        hint = f": choose among {listed} with --entry, or entry= of itc.load" if functions else ""
        raise FormatError(f"the module has no function @main{hint}")
    return public[0]


def choose_entry(module: ModuleOp, name: str | None = None) -> None:
    """Rename that function, or the main one, to `@main`. Erase those that it does not call."""
    functions = _functions(module)
    name = main_function(module).sym_name.data if name is None else name.removeprefix("@")
    if name not in functions:
        listed = ", ".join(f"@{name}" for name in functions) or "none"
        raise InputError(f"the module has no function @{name}: it has {listed}")
    swapped = {name: "main", "main": name}
    for op in module.walk():
        if isinstance(op, FuncOp) and op.sym_name.data in swapped:
            op.sym_name = StringAttr(swapped[op.sym_name.data])
        elif isinstance(op, CallOp) and op.callee.string_value() in swapped:
            op.callee = SymbolRefAttr(swapped[op.callee.string_value()])
    functions, reached = _functions(module), ["main"]
    for name in reached:
        calls = (
            op.callee.string_value() for op in functions[name].walk() if isinstance(op, CallOp)
        )
        reached += {*calls} & functions.keys() - {*reached}
    for name in functions.keys() - reached:
        module.body.block.erase_op(functions[name])


def _functions(module: ModuleOp) -> dict[str, FuncOp]:
    return {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp) and op.body.blocks}


def is_at_loop_stage(module: ModuleOp) -> bool:
    """Whether `@main` takes or gives buffers instead of tensors."""
    main = _functions(module).get("main")
    types = (*main.function_type.inputs, *main.function_type.outputs) if main else ()
    return any(isinstance(type_, MemRefType) for type_ in types)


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


def note_on(
    attributes: ArrayAttr[DictionaryAttr] | None, key: str, values: Sequence[Attribute | None]
) -> ArrayAttr[DictionaryAttr] | None:
    """The attributes of a function's arguments or results, with `key` where there is a value."""
    entries = [dict(entry.data) for entry in attributes] if attributes else [{} for _ in values]
    for entry, value in zip(entries, values, strict=True):
        if value is not None:
            entry[key] = value
    return ArrayAttr(map(DictionaryAttr, entries)) if any(entries) else None


def taken_from(
    attributes: ArrayAttr[DictionaryAttr] | None, key: str
) -> tuple[ArrayAttr[DictionaryAttr] | None, dict[int, Attribute]]:
    """Those attributes without `key`, and its values by position."""
    entries = [dict(entry.data) for entry in attributes or ()]
    values = {n: entry.pop(key) for n, entry in enumerate(entries) if key in entry}
    return ArrayAttr(map(DictionaryAttr, entries)) if any(entries) else None, values


def _callers_types(
    types: Sequence[Attribute], attributes: ArrayAttr[DictionaryAttr] | None
) -> list[TensorType]:
    real = list(types)
    for position, entries in enumerate(attributes or ()):
        real[position] = entries.data.get(ELEMENT_TYPE, real[position])
    return [tensor_type(shape_of(a), dtype_of(b)) for a, b in zip(types, real, strict=True)]


def multiplies_bf16(module: ModuleOp) -> bool:
    return any(isinstance(op, WeightedOp) and dtype_of(op.input) == BF16 for op in module.walk())
