"""Sizes and conditions as text, such as `(height + 1) floordiv 2` and `tokens <= 512`."""

import ast
import keyword
import re
from functools import lru_cache

from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes.expressions import FUNCTIONS, Dim, from_terms, symbol, terms_of

_MOST_CHARACTERS = 20_000
_LARGEST_NUMBER = 1 << 62


def is_name(name: object) -> bool:
    """Whether it can name a symbol in MLIR, ONNX and C."""
    is_plain = isinstance(name, str) and re.fullmatch(r"[a-zA-Z_]\w{0,63}", name, re.ASCII)
    return bool(is_plain) and name not in (*keyword.kwlist, "floordiv", "min", "max")


@lru_cache(maxsize=1024)
def parse_dim(text: str) -> Dim:
    """It raises ValueError. The text is only parsed, and never run."""
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"a size is past the limit of {_MOST_CHARACTERS:,} characters")
    try:
        dim = _value(ast.parse(re.sub(r"\bfloordiv\b", "//", text.strip()), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, ZeroDivisionError, UnsupportedError) as error:
        raise ValueError(f"{text!r} is not a size") from error
    if any(abs(coefficient) > _LARGEST_NUMBER for coefficient in terms_of(dim).values()):
        raise ValueError(f"{text!r} is too large")
    return dim


def parse_condition(text: str) -> Dim:
    """The margin by which it holds, which is negative where it does not."""
    smaller, relation, larger = text.partition("<=")
    if not relation:
        raise ValueError(f"{text!r} is not a condition of the form a <= b")
    return parse_dim(larger) - parse_dim(smaller)


def print_condition(margin: Dim) -> str:
    smaller = negative_part(margin)
    return f"{smaller} <= {margin + smaller}"


def negative_part(dim: Dim) -> Dim:
    return from_terms({atoms: -c for atoms, c in terms_of(dim).items() if c < 0})


def _value(node: ast.expr) -> Dim:
    match node:
        case ast.Constant(value=int(number)) if not isinstance(number, bool):
            return number
        case ast.Name(id=name) if is_name(name):
            return symbol(name)
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand)
        case ast.BinOp(op=ast.Add()):
            return _value(node.left) + _value(node.right)
        case ast.BinOp(op=ast.Sub()):
            return _value(node.left) - _value(node.right)
        case ast.BinOp(op=ast.Mult()):
            return _value(node.left) * _value(node.right)
        case ast.BinOp(op=ast.FloorDiv()):
            return _value(node.left) // _value(node.right)
        case ast.Call(func=ast.Name(id="min" | "max" as name), args=[a, b], keywords=[]):
            return FUNCTIONS[name](_value(a), _value(b))
    raise SyntaxError
