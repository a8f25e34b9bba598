"""Python numbers that a model computes from the sizes of its tensors."""

from functools import reduce
from operator import add, mul
from typing import Any

import torch
from torch.fx import Node

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F64, I64
from itc_mlir.importers.graph.values import GraphBuilder, Value
from itc_mlir.importers.torch.private import OperatorBase
from itc_mlir.importers.torch.symbols import Symbols, symbols_of
from itc_mlir.support.sizes import Dim, NeedsFixedSize, is_from_data

_CHECKS = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")
_FUNCTIONS = {
    "sqrt": itc.SqrtOp,
    "log": itc.LogOp,
    "exp": itc.ExpOp,
    "sin": itc.SinOp,
    "cos": itc.CosOp,
}


def is_about_sizes(node: Node, symbols: Symbols) -> bool:
    """Whether it computes such a number, or is a check that the trace's guards include."""
    name, value = getattr(node.target, "_opname", ""), node.meta.get("val")
    if name in _CHECKS:
        checked: Any = [source.meta.get("val") for source in node.all_input_nodes]
        is_known = all(symbols.knows(number) or isinstance(number, int) for number in checked)
        return is_known and not any(map(is_from_data, symbols.names_among(checked)))
    is_python = not isinstance(node.target, OperatorBase) or name.startswith("sym_")
    return symbols.knows(value) or (is_python and isinstance(value, int | float))


def is_about_memory(node: Node) -> bool:
    """Whether it follows from where a view lies in PyTorch's memory, as some checks do."""
    if getattr(node.target, "_opname", "") in ("sym_storage_offset", "sym_stride"):
        return True
    numbers = (x for x in node.all_input_nodes if not torch.is_tensor(x.meta.get("val")))
    return any(map(is_about_memory, numbers))


def number_for(builder: GraphBuilder, number: Any) -> Any:
    """A size for an integer, and a scalar tensor for a float."""
    if isinstance(number, torch.SymBool):
        return SizeTest(symbols_of(builder), number.node.expr)
    if isinstance(number, torch.SymFloat):
        return _float(builder, number.node.expr)
    return symbols_of(builder).dim(number)


def as_operand(builder: GraphBuilder, number: Any) -> Any:
    return builder.value(number.margin(), I64) >= 0 if isinstance(number, SizeTest) else number


class SizeTest:
    """A comparison of sizes. It has no answer before a run."""

    def __init__(self, symbols: Symbols, expression: Any) -> None:
        self._symbols, self._expression = symbols, expression

    def margin(self) -> Dim:
        """It is negative where the test fails."""
        return self._symbols.margin(self._expression)

    def establish(self) -> None:
        """A run has checked it, so two sizes that it says are equal can share a name."""
        self._symbols.unify(self._expression)

    def __bool__(self, *_: Any, **__: Any) -> bool:
        raise NeedsFixedSize(self._symbols.names_in(self._expression))

    __array__ = __bool__


def _float(builder: GraphBuilder, expression: Any) -> Value:
    kind = type(expression).__name__.removeprefix("OpaqueUnaryFn_")
    if expression.is_number:
        return builder.constant(float(expression), F64)
    if expression.is_integer:
        return builder.value(symbols_of(builder).integer(expression), F64)
    match kind, [_float(builder, part) for part in expression.args]:
        case "ToFloat", [value]:
            return value
        case "Add" | "Mul", values:
            return reduce(add if kind == "Add" else mul, values)
        case "IntTrueDiv" | "FloatTrueDiv", [a, b]:
            return a / b
        case "FloatPow" | "Pow", [a, b]:
            return a.pow(b)
        case _, [value] if kind in _FUNCTIONS:
            return value.apply(_FUNCTIONS[kind])
    raise NeedsFixedSize(symbols_of(builder).names_in(expression))
