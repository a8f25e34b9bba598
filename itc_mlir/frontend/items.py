"""Python numbers that a model reads from a tensor with `item()`. They stay scalar tensors."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from itc_mlir.dialects.types import BOOL, F64, I64
from itc_mlir.errors import UnsupportedError
from itc_mlir.frontend.symbols import Symbols
from itc_mlir.frontend.values import GraphBuilder, Value

_DTYPES = {torch.SymBool: BOOL, torch.SymInt: I64, torch.SymFloat: F64}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "neg", "abs", "and_", "or_")
_CONVERSIONS = ("item", "_local_scalar_dense", "sym_float")
_OPERAND_POSITIONS = dict.fromkeys([*_COMPARISONS, "add", "sub", "mul", "div"], 1)
_OPERAND_POSITIONS |= {"cond": 0, "scalar_tensor": 0}
"""Where an op takes a scalar tensor as it does a number."""
_REFUSAL = "it needs a tensor's data as a Python value"


def is_read_from_data(node: Node, symbols: Symbols) -> bool:
    number = node.meta.get("val")
    return type(number) in _DTYPES and not symbols.knows(number)


def number_from_data(builder: GraphBuilder, node: Node, args: Sequence[Any]) -> Value:
    name, dtype = _name(node), _DTYPES[type(node.meta["val"])]
    if name in _CONVERSIONS:
        return builder.value(args[0], dtype).reshape(())
    if name in _COMPARISONS:
        is_float = any(isinstance(x, float) or getattr(x, "is_float", 0) is True for x in args)
        return builder.value(args[0], F64 if is_float else I64).compare(name, args[1])
    if name in _ARITHMETIC:
        return getattr(operator, name)(*(builder.value(x, dtype) for x in args))
    raise UnsupportedError(_REFUSAL)


def require_numbers_as_operands(node: Node, symbols: Symbols) -> None:
    """A converter would take such a number for a size or an option."""
    allowed = _OPERAND_POSITIONS.get(_name(node))
    others = [arg for position, arg in enumerate(node.args) if position != allowed]
    for arg in pytree.tree_leaves((others, dict(node.kwargs))):
        if isinstance(arg, Node) and is_read_from_data(arg, symbols):
            raise UnsupportedError(_REFUSAL)


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]
