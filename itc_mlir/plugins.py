"""All that a plugin needs in order to add ops and passes. docs/plugins.md has an example."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from xdsl.irdl import irdl_op_definition
from xdsl.passes import ModulePass

from itc_mlir.compiler import pipeline
from itc_mlir.dialects.itc import BinaryOp, ElementwiseOp, ItcOp, UnaryOp
from itc_mlir.dialects.itc.base import TYPES, require
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import dtype_of, shape_of, tensor_type
from itc_mlir.importers.graph.values import Value
from itc_mlir.ir.interpreter.execution import semantics
from itc_mlir.ir.storage.context import DIALECTS
from itc_mlir.lowering.linalg import builder
from itc_mlir.lowering.scalar import Element, ScalarBuilder
from itc_mlir.lowering.scalar.functions import scalar_definition
from itc_mlir.support import extensions
from itc_mlir.support.errors import InputError
from itc_mlir.transforms.driver import Declined, apply_rules
from itc_mlir.transforms.values import made_by, uniform_value

__all__ = [
    "TYPES",
    "BinaryOp",
    "Declined",
    "Element",
    "ItcOp",
    "ScalarBuilder",
    "UnaryOp",
    "Value",
    "apply_rules",
    "converter",
    "dtype_of",
    "evaluator",
    "lowering",
    "made_by",
    "module_pass",
    "op",
    "require",
    "scalar",
    "shape_of",
    "tensor_type",
    "uniform_value",
]

_Op = TypeVar("_Op", bound=type[ItcOp])
_Pass = TypeVar("_Pass", bound=type[ModulePass])
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Decorator = Callable[[_Function], _Function]


def op(kind: _Op) -> _Op:
    """Define an op, in the place of xDSL's `@irdl_op_definition`. It needs a prefix of its own."""
    prefix, dot, _ = kind.name.partition(".")
    if not dot or prefix in DIALECTS:
        raise InputError(f"the op {kind.name} needs a dialect name that ITC does not use")
    kind = irdl_op_definition(kind)
    _add(extensions.OPS, kind.name, kind)
    return kind


def module_pass(*, when_compiling: bool = False) -> Callable[[_Pass], _Pass]:
    """Make a pass known by its name. With `when_compiling`, `simplify` runs it, as compiles do."""

    def register(kind: _Pass) -> _Pass:
        if kind.name in pipeline.PASSES:
            raise InputError(f"ITC has a pass named {kind.name} already")
        _add(extensions.PASSES, kind.name, kind)
        if when_compiling:
            extensions.PASSES_WHEN_COMPILING[kind.name] = kind
        return kind

    return register


def converter(name: str) -> _Decorator[_Function]:
    """Import the PyTorch op `namespace::name`. The function takes and gives graph values."""

    def register(function: _Function) -> _Function:
        _add(extensions.CONVERTERS, name, function)
        return function

    return register


def evaluator(kind: type[ItcOp]) -> _Decorator[_Function]:
    """`function(op, *arrays)` computes the op's results in NumPy."""
    return _defining(semantics, kind, lambda x: (np.shape(x), np.asarray(x).dtype))


def lowering(kind: type[ItcOp]) -> _Decorator[_Function]:
    """`function(op, builder, *tensors)` builds the op's results from loop nests."""
    return _defining(builder.lowering, kind, lambda x: (x.shape, x.dtype))


def scalar(kind: type[ElementwiseOp]) -> _Decorator[_Function]:
    """`function(op, builder, *elements)` gives one element. Such an op fuses into epilogues."""
    return _defining(scalar_definition, kind, lambda x: (None, x.dtype))


def _defining(
    dispatcher: Any, kind: type[ItcOp], type_of: Callable[[Any], tuple[Any, Any]]
) -> _Decorator[_Function]:
    """Results of the wrong type would go unnoticed in native code, so each one is checked."""

    def register(function: _Function) -> _Function:
        def checked(op: ItcOp, *arguments: Any) -> Any:
            given = function(op, *arguments)
            types = [*map(type_of, given if isinstance(given, tuple) else (given,))]
            if len(types) != len(op.results) or any(
                shape not in (None, shape_of(result)) or dtype != dtype_of(result)
                for (shape, dtype), result in zip(types, op.results, strict=True)
            ):
                wanted = ", ".join(map(str, op.result_types))
                raise InputError(f"{describe(op)}: {function.__name__} must give {wanted}")
            return given

        extensions.note_source(function)
        dispatcher.register(kind, checked)
        return function

    return register


def _add(table: dict[str, Any], name: str, item: Any) -> None:
    """A notebook cell that runs again replaces its own entry."""
    if name in table and table[name].__qualname__ != item.__qualname__:
        raise InputError(f"two plugins define {name}")
    extensions.note_source(item)
    table[name] = item
