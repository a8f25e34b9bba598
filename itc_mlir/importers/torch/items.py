"""Python numbers that a model reads from a tensor with `item()`.

One that a shape follows from becomes a size. The others stay scalar tensors.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, F64, I64
from itc_mlir.importers.graph.control import counted, require
from itc_mlir.importers.graph.data_sizes import upper_bound
from itc_mlir.importers.graph.values import GraphBuilder, Value
from itc_mlir.importers.torch.numbers import as_operand
from itc_mlir.importers.torch.private import pytree
from itc_mlir.importers.torch.symbols import Symbols, symbols_of
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import Dim, least

_DTYPES = {torch.SymBool: BOOL, torch.SymInt: I64, torch.SymFloat: F64}
_READS = ("item", "_local_scalar_dense")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_FUNCTIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg", "abs")},
    "and_": operator.and_,
    "or_": operator.or_,
    "sym_not": operator.invert,
    "sym_min": Value.minimum,
    "sym_max": Value.maximum,
    "sym_float": lambda x: x,
    "mod": lambda a, b: (a.fmod(b) + b).fmod(b),
    "floordiv": lambda a, b: (a - (a.fmod(b) + b).fmod(b)) / b,
}
_ROUNDING = {"floor": itc.FloorOp, "ceil": itc.CeilOp, "trunc": itc.TruncOp, "round": itc.RoundOp}
_OPERAND_POSITIONS = {
    **dict.fromkeys([*_COMPARISONS, "add", "sub", "rsub", "mul", "div", "full", "fill"], (1,)),
    **dict.fromkeys(["cond", "scalar_tensor", "_assert_scalar"], (0,)),
    **dict.fromkeys(["clamp", "where"], (1, 2)),
    **dict.fromkeys(["masked_fill", "select", "narrow"], (2,)),
    **dict.fromkeys(["slice", "while_loop"], (2, 3)),
}
"""Where an op takes a scalar tensor as it does a number."""
_REFUSAL = "it needs a tensor's data as a Python value"


def is_read_from_data(node: Node, symbols: Symbols) -> bool:
    number = node.meta.get("val")
    return type(number) in _DTYPES and (_name(node) in _READS or not symbols.knows(number))


def number_from_data(builder: GraphBuilder, node: Node, args: Sequence[Any]) -> Value | Dim:
    name, fake = _name(node), node.meta["val"]
    dtype, args = _DTYPES[type(fake)], [as_operand(builder, arg) for arg in args]
    is_float = any(isinstance(x, float) or getattr(x, "is_float", 0) is True for x in args)
    if name in (*_READS, "getitem"):
        number = args[0][args[1]] if name == "getitem" else args[0]
        value = builder.value(number, dtype).reshape(())
        return _integer(value, node) if dtype == I64 else value
    if name in _COMPARISONS:
        return builder.value(args[0], F64 if is_float else I64).compare(name, args[1])
    if name in _FUNCTIONS and not (is_float and name in ("mod", "floordiv")):
        return _FUNCTIONS[name](*(builder.value(x, dtype) for x in args))
    if name in _ROUNDING and is_float and len(args) == 1:
        return args[0].apply(_ROUNDING[name]).cast(dtype)
    raise UnsupportedError(_REFUSAL)


def size_from_data(count: Value, fake: Any) -> Dim:
    """The size that PyTorch calls `fake`, within what the ops and the model's checks allow."""
    symbols = symbols_of(count.builder)
    if isinstance(fake, int) or symbols.knows(fake):
        require(count.eq(size := symbols.dim(fake)), f"a number from the data must be {size}")
        return size
    bounds = [n for n in (upper_bound(count.ssa), *symbols.limits_of(fake)) if n is not None]
    symbols.learn(size := counted(count, reduce(least, bounds) if bounds else None), fake)
    return size


def require_numbers_as_operands(node: Node, symbols: Symbols) -> None:
    """A converter would take such a number for a size or an option."""
    allowed = _OPERAND_POSITIONS.get(_name(node), ())
    others = [arg for position, arg in enumerate(node.args) if position not in allowed]
    for arg in pytree.tree_leaves((others, dict(node.kwargs))):
        number = arg.meta.get("val") if isinstance(arg, Node) else None
        if type(number) in _DTYPES and not symbols.knows(number):
            raise UnsupportedError(_REFUSAL)


def _integer(value: Value, node: Node) -> Value | Dim:
    fake = node.meta["val"]
    modules: Any = node.graph.owning_module.modules()  # pyright: ignore[reportOptionalMemberAccess]
    fakes = [other.meta.get("val") for module in modules for other in module.graph.nodes]
    sizes: Any = (n for x in pytree.tree_leaves(fakes) if torch.is_tensor(x) for n in x.shape)
    unknowns = fake.node.expr.free_symbols
    is_size = any(
        isinstance(n, torch.SymInt) and n.node.expr.free_symbols & unknowns for n in sizes
    )
    return (
        size_from_data(value, fake) if is_size or symbols_of(value.builder).knows(fake) else value
    )


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]
