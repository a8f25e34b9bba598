"""What a function's ops demand of its arguments' sizes."""

from dataclasses import dataclass, field

from itc_mlir.support.sizes import Dim, is_fixed, substitute, symbol, symbols_in
from itc_mlir.support.sizes.expressions import terms_of


class Retry(Exception):
    """A size has a new spelling, so the shapes must be inferred again."""


@dataclass
class Ties:
    sizes: dict[str, Dim]
    """Each symbol that stands for a `?`, in terms of those that are still free."""
    margins: list[Dim] = field(default_factory=list)
    """What each call must find not to be negative."""
    _shorter: dict[Dim, Dim] = field(default_factory=dict)

    def respell(self, dim: Dim) -> Dim:
        while dim in self._shorter:
            dim = self._shorter[dim]
        return dim

    def equate(self, a: Dim, b: Dim) -> None:
        """Eliminate a symbol if that is possible, and else have each call check."""
        for name in reversed([name for name in self.sizes if name in symbols_in(a - b)]):
            if (solution := _solved(a - b, name)) is not None:
                self.sizes = {key: substitute(x, {name: solution}) for key, x in self.sizes.items()}
                self.margins, self._shorter = [], {}
                raise Retry
        self.margins += a - b, b - a
        short, long = sorted(
            map(self.respell, (a, b)), key=lambda x: (not is_fixed(x), len(str(x)))
        )
        if short != long and not is_fixed(long) and not str(long).isidentifier():
            self._shorter[long] = short
            raise Retry


def _solved(zero: Dim, name: str) -> Dim | None:
    """A spelling of the symbol that makes it 0. One that must be a multiple becomes the factor."""
    size = symbol(name)
    for signed in (zero, -zero):
        if name not in symbols_in(rest := size - signed):
            return rest if not is_fixed(rest) or rest > 0 else None
    atoms = (atom for factors in terms_of(zero) for atom in factors if atom.function == "floordiv")
    for _, _, (dividend, divisor) in atoms:
        is_multiple = dividend == size and is_fixed(divisor)
        remainder = size % divisor
        if is_multiple and zero % remainder == 0 and name not in symbols_in(zero // remainder):
            return size * divisor
    return None
