"""PyTorch's symbolic sizes as ITC's, with what the trace assumed about them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import reduce
from itertools import count, permutations
from math import gcd, prod
from typing import Any

import sympy
import torch

from itc_mlir.dialects.types import Shape
from itc_mlir.importers.graph.assumptions import Assumptions
from itc_mlir.importers.graph.values import GraphBuilder
from itc_mlir.importers.torch.dynamic import Axis, Wish, Wishes
from itc_mlir.importers.torch.private import pytree
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import (
    Axes,
    Dim,
    NeedsFixedSize,
    common_factor,
    constant_part,
    greatest,
    is_fixed,
    is_name,
    least,
    substitute,
    symbol,
    symbols_in,
)

_LONGEST_PERIOD = 512
_LARGEST_EXACT_FACTOR = 1 << 20
_DATA_DEPENDENT = "its result's shape depends on the data"


class Symbols(Assumptions):
    """Without inputs it is for a static trace, in which any symbol comes from the data."""

    def __init__(
        self,
        fakes: Sequence[torch.Tensor] = (),
        names: Sequence[str] = (),
        wishes: Wishes | None = None,
    ) -> None:
        super().__init__()
        self._fakes, self._wishes = fakes, wishes or {}
        self._dims, self._settled = dict[Any, Dim](), dict[Dim, int]()
        extents = {
            (number, axis): extent
            for number, fake in enumerate(fakes)
            for axis, extent in enumerate(fake.shape)
            if isinstance(extent, torch.SymInt)
        }
        self._environment: Any = next((extent.node.shape_env for extent in extents.values()), None)
        taken = {wish.name for wish in self._wishes.values()}
        for axis in sorted(extents, key=lambda axis: not self._wishes.get(axis, Wish()).name):
            expression, name = extents[axis].node.expr, self._wishes.get(axis, Wish()).name
            for unknown in sorted(expression.free_symbols - self._dims.keys(), key=str):
                is_named = name and expression == unknown
                own = name if name and is_named else _unused(f"{names[axis[0]]}_{axis[1]}", taken)
                self._dims[unknown] = symbol(own)
                taken.add(own)
        self.example = {
            str(dim): int(self._environment.backed_var_to_val[key])
            for key, dim in self._dims.items()
        }
        self._follow_periods()

    def shape(self, tensor: torch.Tensor) -> Shape:
        """Of a real or fake tensor, which must be of a kind that ITC can hold."""
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UnsupportedError("sparse and nested tensors are not supported")
        if tensor.device.type != "cpu":
            raise UnsupportedError(f"tensors must be on the CPU, not on {tensor.device}")
        return tuple(map(self.dim, tensor.shape))

    def dim(self, size: Any) -> Dim:
        return self.integer(size.node.expr) if isinstance(size, torch.SymInt) else size

    def knows(self, number: Any) -> bool:
        """Whether it is a symbolic number that follows from the sizes known so far."""
        is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
        return is_symbolic and not self._unknowns(number.node.expr)

    def knows_shape(self, tensor: torch.Tensor) -> bool:
        return all(isinstance(size, int) or self.knows(size) for size in tensor.shape)

    def learn(self, ours: Dim, pytorchs: Any) -> None:
        """Note that an op has found this size, which may be new to us."""
        if isinstance(pytorchs, torch.SymInt):
            factor, unknown = pytorchs.node.expr.as_coeff_Mul()
            if unknown.is_Symbol and self._unknowns(unknown):
                self.data.known[unknown] = ours // int(factor)

    def unify(self, test: Any) -> None:
        for old, new in permutations(test.args if isinstance(test, sympy.Eq) else (), 2):
            if old in self.data.known and old not in new.free_symbols:
                self.data.known[old] = self.integer(new)
                return

    def limits_of(self, size: torch.SymInt) -> Iterator[Dim]:
        """What the model's checks say that a size from the data does not exceed."""
        environment, expression = size.node.shape_env, size.node.expr
        if (upper := environment.bound_sympy(expression).upper).is_Integer:
            yield int(upper)
        for check in (c for group in environment.deferred_runtime_asserts.values() for c in group):
            if isinstance(test := environment.replace(check.expr), sympy.Le | sympy.Lt):
                limit = expression + test.rhs - test.lhs
                if not self._unknowns(limit):
                    yield self.integer(limit)

    def names_in(self, expression: Any) -> set[str]:
        return symbols_in(*map(self._ours, expression.free_symbols - self._unknowns(expression)))

    def _ours(self, unknown: Any) -> Dim:
        return self._dims[unknown] if unknown in self._dims else self.data.known[unknown]

    def _unknowns(self, expression: Any) -> set[Any]:
        return expression.free_symbols - self._dims.keys() - self.data.known.keys()

    def names_among(self, fakes: Any) -> set[str]:
        """The symbols in any nest of fake tensors and numbers."""
        leaves = pytree.tree_leaves(fakes)
        numbers: Any = (
            n for x in leaves for n in (x.shape if isinstance(x, torch.Tensor) else [x])
        )
        return {name for n in numbers if self.knows(n) for name in self.names_in(n.node.expr)}

    def assume_equal(self, ours: Dim, pytorchs: Dim) -> bool:
        """If ours is a number, later sizes of PyTorch's become numbers too."""
        if (equal := self.assume(ours - pytorchs) and self.assume(pytorchs - ours)) and is_fixed(
            ours
        ):
            self._settled[pytorchs - constant_part(pytorchs)] = ours - constant_part(pytorchs)
        return equal

    def conditions(self) -> tuple[list[Dim], list[Dim]]:
        """What must hold, and apart from that, where the trace only took a size not to be 1."""
        needed, above_one = list(self.margins), list[Dim]()
        for guard in self._guards():
            size = _size_above_one(guard)
            if size is None:
                needed += map(self.margin, sympy.And.make_args(guard))
            else:
                needed.append(self.integer(size) - 1 if guard.rel_op != "!=" else 0)
                above_one.append(self.margin(guard))
        for (number, axis), wish in self._wishes.items():
            extent = self.dim(self._fakes[number].shape[axis])
            needed += extent - wish.low, wish.high - extent
        return needed, above_one

    def hidden_ties(self) -> list[tuple[Axis, Axis]]:
        """The axes that a guard such as `32 * n * a == 32 * n * b` has made equal unnoticed."""
        places = {
            extent.node.expr: (number, axis)
            for number, fake in enumerate(self._fakes)
            for axis, extent in enumerate(fake.shape)
            if isinstance(extent, torch.SymInt) and extent.node.expr.is_Symbol
        }
        equal: list[Any] = [guard for guard in self._guards() if isinstance(guard, sympy.Eq)]
        ratios = ((guard.lhs / guard.rhs).as_numer_denom() for guard in equal if guard.rhs != 0)
        return [(places[a], places[b]) for a, b in ratios if a in places and b in places]

    def integer(self, expression: Any) -> Dim:
        if self._unknowns(expression):
            raise UnsupportedError(_DATA_DEPENDENT)
        with suppress(NeedsFixedSize):  # The part at fault may be a float, which has no symbols.
            value, denominator = self._rational(expression)
            if denominator == 1:
                return value
        raise NeedsFixedSize(self.names_in(expression))

    def _rational(self, expression: Any) -> tuple[Dim, int]:
        """A numerator and a denominator. A float is exact, since only short ones are taken."""
        kind, parts = type(expression).__name__, expression.args
        if expression.is_Symbol:
            return self._ours(expression), 1
        if expression.is_Rational or expression.is_Float:
            number = Fraction(float(expression) if expression.is_Float else str(expression))
            if not expression.is_Float or max(number.as_integer_ratio()) < _LARGEST_EXACT_FACTOR:
                return number.as_integer_ratio()
        values = [self._rational(part) for part in parts]
        match kind, values:
            case "Add", _:
                common = prod(d for _, d in values)
                return _reduced(sum(n * (common // d) for n, d in values), common)
            case "Mul", _:
                return _reduced(prod(n for n, _ in values), prod(d for _, d in values))
            case "Pow" | "PowByNatural", [(base, 1), (int(power), 1)] if 0 <= power <= 8:
                return prod([base] * power), 1
            case "FloorDiv" | "CleanDiv", [(a, 1), (b, 1)]:
                whole = constant_part(quotient := a // b)
                return self._settled.get(quotient - whole, quotient - whole) + whole, 1
            case "Mod" | "PythonMod", [(a, 1), (b, 1)]:
                return a % b, 1
            case "Min" | "Max", _ if all(d == 1 for _, d in values):
                return reduce(least if kind == "Min" else greatest, (n for n, _ in values)), 1
            case "Abs", [(n, d)]:
                return greatest(n, -n), d
            case "ToFloat" | "Identity", [value]:
                return value
            # One correctly rounded quotient is whole exactly where the true one is.
            case "FloorToInt" | "floor" | "TruncToInt" | "CeilToInt" | "ceiling", [(n, d)]:
                is_up = kind in ("CeilToInt", "ceiling") or (
                    kind == "TruncToInt" and not self.assume(n + d - 1)
                )
                return (n + (d - 1) * is_up) // d, 1
            case "IntTrueDiv" | "FloatTrueDiv", [(n, d), (int(m), e)] if m > 0:
                return _reduced(n * e, d * m)
        raise NeedsFixedSize(self.names_in(expression))

    def _guards(self) -> Iterator[Any]:
        if (environment := self._environment) is None:
            return
        checks = [
            check for group in environment.deferred_runtime_asserts.values() for check in group
        ]
        for expression in dict.fromkeys(item.expr for item in (*environment.guards, *checks)):
            # A symbol that has been replaced since the import began is still one of ours.
            gone = {s: environment.replace(s) for s in expression.free_symbols - self._dims.keys()}
            if (
                guard := expression.xreplace(gone)
            ).free_symbols and guard.free_symbols <= self._dims.keys():
                yield guard
        for unknown in self._dims:
            bounds = environment.var_to_range[unknown]
            yield sympy.Ge(unknown, max(2, int(bounds.lower)), evaluate=False)
            if bounds.upper.is_Integer:
                yield sympy.Le(unknown, bounds.upper, evaluate=False)

    def margin(self, guard: Any) -> Dim:
        """A size that is not negative exactly where the guard holds."""
        if guard in (sympy.true, sympy.false):
            return 0 if guard else -1
        if isinstance(guard, sympy.And | sympy.Or):
            join = least if isinstance(guard, sympy.And) else greatest
            return reduce(join, map(self.margin, guard.args))
        if isinstance(guard, sympy.Not):
            return -self.margin(guard.args[0]) - 1
        if not guard.is_Relational:
            raise NeedsFixedSize(self.names_in(guard), f"the model's test {guard}")
        try:
            (a, d), (b, e) = self._rational(guard.lhs), self._rational(guard.rhs)
        except NeedsFixedSize as error:
            raise NeedsFixedSize(self.names_in(guard), f"the model's test {guard}") from error
        gap = a * e - b * d
        return {
            ">=": gap,
            ">": gap - 1,
            "<=": -gap,
            "<": -gap - 1,
            "==": least(gap, -gap),
            "!=": greatest(gap, -gap) - 1,
        }[guard.rel_op]

    def _follow_periods(self) -> None:
        """A size that must be a multiple of 8 becomes `8 * n`, so that its quotients simplify."""
        equalities = [guard for guard in self._guards() if isinstance(guard, sympy.Eq)]
        for name, size in self.example.items():
            own = []
            for guard in (guard for guard in equalities if self.names_in(guard) == {name}):
                with suppress(NeedsFixedSize):
                    own.append(self.margin(guard))
            axes = Axes({name: size}, tuple(own))
            steps = (
                n
                for n in range(1, _LONGEST_PERIOD)
                if not any(axes.broken_by({name: size + k * n}) is not None for k in (1, 2, 3))
            )
            if own and (step := next(steps, 1)) > 1:
                offset = -(-size % step)
                periodic = {name: step * symbol(name) + offset}
                self._dims = {key: substitute(dim, periodic) for key, dim in self._dims.items()}
                self.example[name] = (size - offset) // step
        self.margins.clear()


def symbols_of(builder: GraphBuilder) -> Symbols:
    assert isinstance(builder.symbols, Symbols), "the graph is not a trace of PyTorch's"
    return builder.symbols


def _reduced(numerator: Dim, denominator: int) -> tuple[Dim, int]:
    common = gcd(common_factor(numerator), denominator)
    return numerator // common, denominator // common


def _size_above_one(guard: Any) -> Any:
    """The size, if the guard says only that it is not 1."""
    if not guard.is_Relational:
        return None
    guard = guard.reversed if guard.lhs.is_Integer else guard
    if not guard.rhs.is_Integer or not guard.lhs.is_integer:
        return None
    least_allowed = {"!=": guard.rhs + 1, ">": guard.rhs + 1, ">=": guard.rhs}.get(guard.rel_op)
    return guard.lhs if least_allowed == 2 else None


def _unused(wanted: str, taken: set[str | None]) -> str:
    stem = re.sub(r"\W", "_", wanted, flags=re.ASCII)[-48:]
    stem = stem if is_name(stem) else f"input_{stem}"
    return next(name for n in count() if (name := stem + "_" * n) not in taken)
