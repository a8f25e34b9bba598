"""The three linear maps of F(4, 3), along one axis.

They evaluate polynomials at 0, ±a, ±b and infinity. The usual a = 1, b = 2 gives several times the
rounding error. All normalization is in the output map, which runs least often.
"""

from collections.abc import Callable, Sequence

from itc_mlir.lowering.scalar import Value

OUTPUTS, POINTS = 4, 6
_A, _B = 2 / 3, 3 / 2
_PAIRS = ((_A, _B), (_B, _A))
PAIRED_POINTS = (_A, -_A, _B, -_B)


def of_inputs(d: Sequence[Value]) -> list[Value]:
    k = d[0].builder

    def at_end(low: Value, middle: Value, high: Value) -> Value:
        return k.fma(middle, -(_A**2 + _B**2), low * (_A * _B) ** 2 + high)

    paired: list[Value] = []
    for point, other in _PAIRS:
        even, odd = k.fma(d[2], -(other**2), d[4]), k.fma(d[1], -(other**2), d[3])
        paired += [k.fma(odd, point, even), k.fma(odd, -point, even)]
    return [at_end(*d[0::2]), *paired, at_end(*d[1::2])]


def of_weights(g: Sequence[Value]) -> list[Value]:
    return [g[0], *(weights_at(g, point) for point in PAIRED_POINTS), g[2]]


def weights_at(g: Sequence[Value], point: Value | float) -> Value:
    k = g[0].builder
    return k.fma(g[1], point, k.fma(g[2], point * point, g[0]))


def of_products(m: Sequence[Value]) -> list[Value]:
    results: list[Value] = []
    for power, end in enumerate((m[0] / (_A * _B) ** 2, None, None, m[5])):
        terms = [] if end is None else [end]
        for (point, other), plus, minus in zip(_PAIRS, m[1:5:2], m[2:5:2], strict=True):
            gain = point**power / (2 * point**2 * (point**2 - other**2))
            terms.append((plus - minus if power % 2 else plus + minus) * gain)
        results.append(sum(terms[1:], terms[0]))
    return results


def along_both_axes(
    transform: Callable[[Sequence[Value]], list[Value]], element: Callable[[int, int], Value]
) -> list[list[Value]]:
    """Transform a square of `element(row, column)`. The result is indexed by column, then row."""
    rows = [transform([element(y, x) for x in range(POINTS)]) for y in range(POINTS)]
    return [transform(column) for column in zip(*rows, strict=True)]
