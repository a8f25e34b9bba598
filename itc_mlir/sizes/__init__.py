"""Sizes that are known only when a model is called. Every stage shares these, and the runtime."""

from itc_mlir.sizes.axes import Axes, bind, describe_condition, may_be, roots_of
from itc_mlir.sizes.expressions import (
    Dim,
    Expr,
    NeedsFixedSize,
    Sizes,
    common_factor,
    fold,
    greatest,
    highest,
    is_fixed,
    least,
    lowest,
    magnitude,
    substitute,
    symbol,
    symbols_in,
)
from itc_mlir.sizes.text import is_name, parse_condition, parse_dim, print_condition

__all__ = [
    "Axes",
    "Dim",
    "Expr",
    "NeedsFixedSize",
    "Sizes",
    "bind",
    "common_factor",
    "describe_condition",
    "fold",
    "greatest",
    "highest",
    "is_fixed",
    "is_name",
    "least",
    "lowest",
    "magnitude",
    "may_be",
    "parse_condition",
    "parse_dim",
    "print_condition",
    "roots_of",
    "substitute",
    "symbol",
    "symbols_in",
]
