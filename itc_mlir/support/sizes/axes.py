"""The sizes that a model accepts, and how a call's inputs give them."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from math import inf
from typing import Any

from itc_mlir.support.errors import InputError
from itc_mlir.support.sizes.expressions import (
    FUNCTIONS,
    Dim,
    Sizes,
    constant_part,
    depends_on_data,
    fold,
    from_terms,
    greatest,
    is_fixed,
    is_room,
    least,
    least_size,
    lowest,
    substitute,
    symbol,
    symbols_in,
    terms_of,
)
from itc_mlir.support.sizes.text import negative_part

Shapes = Sequence[Sequence[Dim]]
_Interval = tuple[Dim, Dim]
_LARGEST_SIZE = 1 << 40


@dataclass(frozen=True)
class Axes:
    """The symbols of a model. It is false if the inputs' shapes are fixed."""

    example: Mapping[str, int] = field(default_factory=dict)
    """Each symbol's size in the example call. Kernels are tuned for it, and are right for all."""
    conditions: tuple[Dim, ...] = ()
    """None of these may be negative."""
    bounds: Mapping[str, Dim] = field(default_factory=dict)
    """The most that each size which depends on the data can be. A run finds those sizes."""

    def __bool__(self) -> bool:
        return bool(self.example)

    @property
    def rooms(self) -> list[str]:
        """The symbols that no input gives. They follow the others."""
        return [*filter(is_room, self.example)]

    def requiring(self, conditions: Iterable[Dim]) -> "Axes":
        """With more conditions. Of those that bound one symbol, only the tightest stay."""
        tightest = dict[Dim, int]()
        for margin in map(_as_bound, dict.fromkeys([*self.conditions, *conditions])):
            if lowest(margin) < 0:
                constant = constant_part(margin)
                tightest[margin - constant] = min(
                    constant, tightest.get(margin - constant, constant)
                )
        return replace(self, conditions=tuple(rest + number for rest, number in tightest.items()))

    def range_of(self, name: str) -> tuple[int, float]:
        """As far as the conditions bound that symbol alone."""
        size = symbol(name)
        lows = (size - margin for margin in self.conditions if is_fixed(size - margin))
        highs = (size + margin for margin in self.conditions if is_fixed(size + margin))
        return max(lows, default=least_size(name)), min(highs, default=inf)

    def broken_by(self, sizes: Sizes) -> Dim | None:
        return next((margin for margin in self.conditions if not _is_met(margin, sizes)), None)

    def typical(self, dim: Dim) -> int:
        """At the example's sizes, with the most that the data can then ask for."""
        return self._highest(dim, self.example) if self.bounds else substitute(dim, self.example)

    def largest(self, dim: Dim) -> Dim:
        """A bound for any data, in terms of the inputs' sizes. Memory is planned with it."""
        return self._highest(dim, {}) if self.bounds and depends_on_data(dim) else dim

    def _highest(self, dim: Dim, sizes: Sizes) -> Dim:
        def leaf(item: Any) -> _Interval:
            if item in self.bounds:
                return 0, self._highest(self.bounds[item], sizes)
            exact = sizes.get(item, symbol(item)) if isinstance(item, str) else item
            return exact, exact

        return fold(dim, leaf, _apply_to_intervals)[1]

    def typical_shape(self, shape: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(map(self.typical, shape))


def _apply_to_intervals(function: str, a: _Interval, b: _Interval) -> _Interval:
    if function == "floordiv":
        b = greatest(b[0], 1), greatest(b[1], 1)
    corners = [FUNCTIONS[function](x, y) for x in a for y in b]
    return reduce(least, corners), reduce(greatest, corners)


def _is_met(margin: Dim, sizes: Sizes) -> bool:
    try:
        return substitute(margin, sizes) >= 0
    except ZeroDivisionError:
        return False


def _as_bound(margin: Dim) -> Dim:
    """`2 <= (n + 31) floordiv 32` as `33 <= n`."""
    rest = margin - constant_part(margin)
    if len(names := symbols_in(margin)) != 1 or not (_rises(rest) or _rises(-rest)):
        return margin
    (name,), rises = names, _rises(rest)
    sizes = range(least_size(name), _LARGEST_SIZE)
    turn = sizes.start + bisect_left(
        sizes, True, key=lambda size: _is_met(margin, {name: size}) == rises
    )
    if turn == _LARGEST_SIZE:
        return -1 if rises else 0
    return symbol(name) - turn if rises else turn - 1 - symbol(name)


def _rises(dim: Dim) -> bool:
    """Whether it never falls as a size grows."""
    for atoms, coefficient in terms_of(dim).items():
        for atom in atoms:
            divides_by_size = atom.function == "floordiv" and not is_fixed(atom.operands[1])
            if coefficient < 0 or divides_by_size or not all(map(_rises, atom.operands)):
                return False
            if len(atoms) > 1 and lowest(from_terms({(atom,): 1})) < 0:
                return False
    return True


def roots_of(shapes: Shapes) -> dict[str, tuple[int, int, int, int]]:
    """For each symbol, the first input and axis that is `step * symbol + offset`, and those two."""
    roots = dict[str, tuple[int, int, int, int]]()
    for number, shape in enumerate(shapes):
        for axis, dim in enumerate(shape):
            if len(names := symbols_in(dim)) == 1 and (name := min(names)) not in roots:
                offset = constant_part(dim)
                if is_fixed(step := (dim - offset) // symbol(name)) and step > 0:
                    roots[name] = number, axis, step, offset
    return roots


def may_be(shape: Sequence[int], dims: Sequence[Dim]) -> bool:
    """Whether the ranks agree, and the extents that are fixed."""
    pairs = zip(shape, dims, strict=False)
    return len(shape) == len(dims) and all(n == dim or not is_fixed(dim) for n, dim in pairs)


def bind(axes: Axes, expected: Shapes, given: Shapes, names: Sequence[str] = ()) -> dict[str, int]:
    """The sizes of a call whose inputs have the right ranks. InputError names the axis at fault.

    Each room is as small as it can be.
    """

    def place(number: int, axis: int) -> str:
        name = names[number] if number < len(names) else ""
        return f"axis {axis} of input {name or number}"

    roots, sizes = roots_of(expected), dict[str, int]()
    for name in axes.example:
        if is_room(name):
            sizes[name] = 1
            continue
        number, axis, step, offset = roots[name]
        sizes[name], rest = divmod((extent := given[number][axis]) - offset, step)
        low, high = (step * bound + offset for bound in axes.range_of(name))
        if rest or not low <= extent <= high:
            allowed = f"at least {low}" if high == inf else f"from {low} to {high}"
            allowed += f", in steps of {step}" if step > 1 else ""
            raise InputError(f"{place(number, axis)} ({name}) must be {allowed}, not {extent}")

    def sources(dim: Dim) -> str:
        return " and ".join(
            f"{name} is {sizes[name]} by {place(*roots[name][:2])}"
            for name in sorted(symbols_in(dim) & roots.keys())
        )

    if (broken := axes.broken_by(sizes)) is not None:
        raise InputError(f"{describe_condition(broken)}, but {sources(broken)}")
    for number, (dims, shape) in enumerate(zip(expected, given, strict=True)):
        for axis, (dim, extent) in enumerate(zip(dims, shape, strict=True)):
            if extent != (wanted := substitute(dim, sizes)):
                reason = "" if is_fixed(dim) else f", since {sources(dim)}"
                raise InputError(f"{place(number, axis)} must be {wanted}, not {extent}{reason}")
    return sizes


def describe_condition(margin: Dim) -> str:
    smaller = negative_part(margin)
    if is_fixed(smaller):
        return f"the size {margin + smaller} must be at least {smaller}"
    return f"the size {smaller} must be at most {margin + smaller}"
