"""An extent as a polynomial in named symbols, each of which stands for a size.

An input's size is 1 or more, unless its name ends in `_or_0`. One that the data decides is named
`u0`, `u1` and so on, as in PyTorch, and may be 0. If nothing bounds `u0`, its bound is `u0_room`,
which the runtime chooses, and raises when a run needs more.

An `Expr` goes wherever an `int` extent does. `==` says whether two are the same for all sizes, so
code must ask `extent != 1`, and not `extent > 1`. A comparison that depends on the sizes, or any
use as a number, raises `NeedsFixedSize`. No answer is ever a guess.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce
from math import gcd, inf, prod
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from itc_mlir.support.errors import UnsupportedError

Dim = int
"""An `int`, or an `Expr`, which type checkers are told to take for one."""
Sizes = Mapping[str, Dim]
_T = TypeVar("_T")
_MOST_TERMS = 256
_LARGE = 10_000
OR_ZERO, ROOM = "_or_0", "_room"


class NeedsFixedSize(UnsupportedError):
    """Something cannot be done unless these symbols have known values."""

    def __init__(self, symbols: Iterable[str], subject: str = "it") -> None:
        super().__init__(tuple(sorted(symbols)), subject)
        self.symbols: tuple[str, ...] = self.args[0]

    def __str__(self) -> str:
        if any(map(is_from_data, self.symbols)):
            return f"{self.args[1]} needs a fixed size for an axis that depends on the data"
        return f"{self.args[1]} needs a fixed size for the axis {' and '.join(self.symbols)}"


class Atom(NamedTuple):
    """A symbol, or a `floordiv`, `min` or `max` that does not simplify."""

    text: str
    function: str = ""
    operands: tuple[Dim, ...] = ()


Terms = dict[tuple[Atom, ...], int]
"""The coefficient of each product of atoms."""

if TYPE_CHECKING:
    _Number = int
else:
    _Number = object


def _arithmetic(function: Callable[[Dim, Dim], Any]) -> Any:
    def method(self: Dim, other: Any) -> Any:
        if isinstance(other, Expr):
            return function(self, other)
        if isinstance(other, float):
            raise NeedsFixedSize(symbols_in(self))
        return function(self, int(other)) if hasattr(other, "denominator") else NotImplemented

    return method


def _unknown(self: Dim, *_: Any, **__: Any) -> NoReturn:
    raise NeedsFixedSize(symbols_in(self))


class Expr(_Number):
    """Arithmetic gives each in one normal form, or gives an `int` if no symbol is left."""

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        self._text = _text(self.terms)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._text == other._text

    def __neg__(self) -> Dim:
        return self * -1

    __add__ = __radd__ = _arithmetic(lambda a, b: _sum(a, b))
    __mul__ = __rmul__ = _arithmetic(lambda a, b: _product(a, b))
    __sub__, __rsub__ = _arithmetic(lambda a, b: a + -b), _arithmetic(lambda a, b: -a + b)
    __floordiv__ = _arithmetic(lambda a, b: _quotient(a, b))
    __rfloordiv__ = _arithmetic(lambda a, b: _quotient(b, a))
    __mod__ = _arithmetic(lambda a, b: a - a // b * b)
    __rmod__ = _arithmetic(lambda a, b: b - b // a * a)
    __ge__, __le__ = (
        _arithmetic(lambda a, b: _holds(a - b)),
        _arithmetic(lambda a, b: _holds(b - a)),
    )
    __gt__, __lt__ = _arithmetic(lambda a, b: a >= b + 1), _arithmetic(lambda a, b: a <= b - 1)
    __index__ = __float__ = __array__ = __abs__ = bit_length = _unknown
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _unknown
    __array_ufunc__ = None


def symbol(name: str) -> Dim:
    return _of(Atom(name))


def is_from_data(name: str) -> bool:
    return name[:1] == "u" and name[1:].isdigit()


def depends_on_data(*dims: Dim) -> bool:
    return not is_fixed(*dims) and any(map(is_from_data, symbols_in(*dims)))


def is_room(name: str) -> bool:
    return name.endswith(ROOM) and is_from_data(name.removesuffix(ROOM))


def least_size(name: str) -> int:
    return 0 if is_from_data(name) or name.endswith(OR_ZERO) else 1


def may_be_empty(*dims: Dim) -> bool:
    """Whether a valid call can make one 0. Each call is checked to keep the others above that."""
    varying = (dim for dim in dims if not is_fixed(dim) and lowest(dim) < 1)
    return not all(map(least_size, symbols_in(*varying)))


def is_fixed(*dims: Dim) -> bool:
    return not any(isinstance(dim, Expr) for dim in dims)


def terms_of(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): dim} if dim else {}


def fold(dim: Dim, leaf: Callable[[Any], _T], apply: Callable[[str, _T, _T], _T]) -> _T:
    """Compute with other values. `leaf` gets each integer, and the name of each symbol.

    `apply` gets `add`, `mul`, `floordiv`, `min` or `max`, and two operands.
    """

    def of_atom(atom: Atom) -> _T:
        operands = [fold(operand, leaf, apply) for operand in atom.operands]
        return apply(atom.function, *operands) if operands else leaf(atom.text)

    def of_term(atoms: tuple[Atom, ...], coefficient: int) -> _T:
        factors = [
            *map(of_atom, atoms),
            *([] if atoms and coefficient == 1 else [leaf(coefficient)]),
        ]
        return reduce(lambda a, b: apply("mul", a, b), factors)

    if not isinstance(dim, Expr):
        return leaf(dim)
    return reduce(lambda a, b: apply("add", a, b), (of_term(*term) for term in dim.terms.items()))


def substitute(dim: Dim, sizes: Sizes) -> Dim:
    """Symbols that `sizes` does not name stay."""

    def leaf(item: Any) -> Dim:
        return (sizes[item] if item in sizes else symbol(item)) if isinstance(item, str) else item

    return fold(dim, leaf, lambda name, a, b: FUNCTIONS[name](a, b))


def symbols_in(*dims: Dim) -> set[str]:
    atoms = {atom for dim in dims for factors in terms_of(dim) for atom in factors}
    inner = (name for atom in atoms for name in symbols_in(*atom.operands))
    return {*inner, *(atom.text for atom in atoms if not atom.operands)}


def constant_part(dim: Dim) -> int:
    return terms_of(dim).get((), 0)


def common_factor(dim: Dim) -> int:
    """A number that divides it at all sizes."""
    return gcd(*terms_of(dim).values())


def magnitude(dim: Dim) -> int:
    """The value for large sizes. It serves to rank choices, all of which are right."""
    return substitute(dim, dict.fromkeys(symbols_in(dim), _LARGE))


def least(a: Dim, b: Dim) -> Dim:
    return a if lowest(b - a) >= 0 else b if lowest(a - b) >= 0 else _extreme("min", a, b)


def greatest(a: Dim, b: Dim) -> Dim:
    return a if lowest(a - b) >= 0 else b if lowest(b - a) >= 0 else _extreme("max", a, b)


FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "min": least,
    "max": greatest,
}


def highest(dim: Dim) -> float:
    return -lowest(-dim)


@lru_cache(maxsize=4096)
def lowest(dim: Dim) -> float:
    """A bound that holds for all sizes. It may not be reached."""
    if not isinstance(dim, Expr):
        return dim
    for atoms, coefficient in dim.terms.items():
        if len(atoms) == 1 and atoms[0].operands:
            return max(_lowest_by_terms(dim), _lowest_without(dim, atoms[0], coefficient))
    return _lowest_by_terms(dim)


def _lowest_by_terms(dim: Expr) -> float:
    """Counted from each atom's own lowest value, it falls only if a coefficient is negative."""
    starts = {atom: _lowest_of_atom(atom) for atoms in dim.terms for atom in atoms}
    if -inf in starts.values():
        return -inf
    shifted = terms_of(
        sum(
            coefficient * prod(_of(atom) + int(starts[atom]) for atom in atoms)
            for atoms, coefficient in dim.terms.items()
        )
    )
    return shifted.get((), 0) if all(c > 0 for atoms, c in shifted.items() if atoms) else -inf


def _lowest_of_atom(atom: Atom) -> float:
    if not atom.operands:
        return least_size(atom.text)
    (first, second), divisor = map(lowest, atom.operands), atom.operands[1]
    if atom.function != "floordiv":
        return min(first, second) if atom.function == "min" else max(first, second)
    if is_fixed(divisor):
        return first if first == -inf else first // divisor
    return 0 if min(first, second) >= 0 else -inf


def _lowest_without(dim: Dim, atom: Atom, coefficient: int) -> float:
    """Puts the atom's operands in its place, where they may cancel against other terms."""
    rest, (a, b) = dim - coefficient * _of(atom), atom.operands
    if atom.function != "floordiv":
        choose = min if (atom.function == "min") == (coefficient > 0) else max
        return choose(lowest(rest + coefficient * a), lowest(rest + coefficient * b))
    if not is_fixed(b):
        return -inf
    scaled = lowest(b * rest + coefficient * (a - b + 1 if coefficient > 0 else a))
    return scaled if scaled == -inf else -(-scaled // b)


def _holds(margin: Dim) -> bool:
    if lowest(margin) < 0 <= highest(margin):
        raise NeedsFixedSize(symbols_in(margin))
    return lowest(margin) >= 0


def _of(atom: Atom) -> Dim:
    return from_terms({(atom,): 1})


def from_terms(terms: Terms) -> Dim:
    terms = {atoms: coefficient for atoms, coefficient in terms.items() if coefficient}
    if len(terms) > _MOST_TERMS or any(len(atoms) > _MOST_TERMS for atoms in terms):
        raise UnsupportedError(f"a size is past the limit of {_MOST_TERMS} terms")
    return Expr(terms) if any(terms) else terms.get((), 0)  # pyright: ignore[reportArgumentType]


@lru_cache(maxsize=4096)
def _sum(a: Dim, b: Dim) -> Dim:
    terms = dict(terms_of(a))
    for atoms, coefficient in terms_of(b).items():
        terms[atoms] = terms.get(atoms, 0) + coefficient
    return from_terms(terms)


@lru_cache(maxsize=4096)
def _product(a: Dim, b: Dim) -> Dim:
    terms: Terms = {}
    for left, x in terms_of(a).items():
        for right, y in terms_of(b).items():
            atoms = tuple(sorted(left + right))
            terms[atoms] = terms.get(atoms, 0) + x * y
    return from_terms(terms)


@lru_cache(maxsize=4096)
def _quotient(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Expr):
        exact = _exact_quotient(a, b)
        return _floor(a, b) if exact is None else exact
    if b <= 0:
        return -a // -b if b else 1 // b
    whole = from_terms({atoms: c // b for atoms, c in terms_of(a).items()})
    rest = terms_of(a - whole * b)
    if not any(rest):
        return whole
    if (common := gcd(b, *(c for atoms, c in rest.items() if atoms))) > 1:
        return whole + from_terms({atoms: c // common for atoms, c in rest.items()}) // (
            b // common
        )
    for atoms, coefficient in rest.items():
        if coefficient == len(atoms) == 1 and atoms[0].function == "floordiv":
            inner, divisor = atoms[0].operands
            if is_fixed(divisor):
                others = from_terms(rest) - _of(atoms[0])
                return whole + (inner + divisor * others) // (divisor * b)
    return whole + _floor(from_terms(rest), b)


def _exact_quotient(a: Dim, b: Expr) -> Dim | None:
    """By long division, the leading terms first."""
    quotient, (divisor, factor) = 0, next(iter(b.terms.items()))
    while a != 0:
        atoms, coefficient = next(iter(terms_of(a).items()))
        if coefficient % factor or Counter(divisor) - Counter(atoms):
            return None
        left = tuple(sorted((Counter(atoms) - Counter(divisor)).elements()))
        step = from_terms({left: coefficient // factor})
        quotient, a = quotient + step, a - step * b
    return quotient


def _floor(a: Dim, b: Dim) -> Dim:
    shown = (str(x) if str(x).isidentifier() or is_fixed(x) else f"({x})" for x in (a, b))
    return _of(Atom(" floordiv ".join(shown), "floordiv", (a, b)))


def _extreme(function: str, *operands: Dim) -> Dim:
    a, b = sorted(operands, key=str)
    return _of(Atom(f"{function}({a}, {b})", function, (a, b)))


def _text(terms: Terms) -> str:
    parts = list[str]()
    for atoms, coefficient in terms.items():
        is_alone = len(atoms) == 1 and (coefficient == 1 or (coefficient == -1 and bool(parts)))
        factors = [
            f"({atom.text})" if atom.function == "floordiv" and not is_alone else atom.text
            for atom in atoms
        ]
        number = [str(abs(coefficient))] if abs(coefficient) != 1 or not atoms else []
        sign = (
            ("-" if coefficient < 0 else "") if not parts else " - " if coefficient < 0 else " + "
        )
        parts.append(sign + " * ".join(number + factors))
    return "".join(parts)
