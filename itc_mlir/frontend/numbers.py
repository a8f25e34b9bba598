"""Python numbers that a model computes from the sizes of its tensors."""

from functools import reduce
from operator import add, mul
from typing import Any

import torch
from torch._ops import OperatorBase
from torch.fx import Node

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F64
from itc_mlir.frontend.symbols import Symbols
from itc_mlir.frontend.values import GraphBuilder, Value
from itc_mlir.sizes import NeedsFixedSize

_CHECKS = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")
_FUNCTIONS = {
    "sqrt": itc.SqrtOp,
    "log": itc.LogOp,
    "exp": itc.ExpOp,
    "sin": itc.SinOp,
    "cos": itc.CosOp,
}


def is_about_sizes(node: Node, symbols: Symbols) -> bool:
    """Whether it computes or checks such a number. The trace's guards include every check."""
    name, value = getattr(node.target, "_opname", ""), node.meta.get("val")
    if name in _CHECKS:
        checked = (source.meta.get("val") for source in node.all_input_nodes)
        return all(symbols.knows(number) or isinstance(number, int) for number in checked)
    is_python = not isinstance(node.target, OperatorBase) or name.startswith("sym_")
    return symbols.knows(value) or (is_python and isinstance(value, int | float))


def number_for(builder: GraphBuilder, number: Any) -> Any:
    """A size for an integer, and a scalar tensor for a float."""
    if isinstance(number, torch.SymBool):
        return _Test(builder.symbols, number)
    if isinstance(number, torch.SymFloat):
        return _float(builder, number.node.expr)
    return builder.symbols.dim(number)


class _Test:
    """It stands for a comparison of sizes, which only checks may read."""

    def __init__(self, symbols: Symbols, test: Any) -> None:
        self._names = symbols.names_in(test.node.expr)

    def __bool__(self, *_: Any, **__: Any) -> bool:
        raise NeedsFixedSize(self._names)

    __array__ = __bool__


def _float(builder: GraphBuilder, expression: Any) -> Value:
    kind = type(expression).__name__.removeprefix("OpaqueUnaryFn_")
    if expression.is_number:
        return builder.constant(float(expression), F64)
    if expression.is_integer:
        return builder.value(builder.symbols.integer(expression), F64)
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
    raise NeedsFixedSize(builder.symbols.names_in(expression))
