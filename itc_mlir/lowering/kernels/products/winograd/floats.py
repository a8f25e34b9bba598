"""Winograd's method in `f32`, with interpolation points ±a and ±b.

The usual ±1 and ±2 give several times the error.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from itc_mlir.dialects.types import F32
from itc_mlir.lowering.kernels.products.winograd.arithmetic import Arithmetic
from itc_mlir.lowering.scalar import Element

_A, _B = 2 / 3, 3 / 2
_PAIRS = ((_A, _B), (_B, _A))
_POINTS = (_A, -_A, _B, -_B)


@dataclass(frozen=True)
class Floats(Arithmetic):
    dtype, depth, cost = F32, 1, 1
    paired_points = np.array(_POINTS, F32)

    def multiply_add(self, x: Element, weight: Element, total: Element) -> Element:
        return total.builder.fma(x, weight, total)

    def of_inputs(self, d: Sequence[Element]) -> list[Element]:
        k = d[0].builder

        def at_end(low: Element, middle: Element, high: Element) -> Element:
            return k.fma(middle, -(_A**2 + _B**2), low * (_A * _B) ** 2 + high)

        paired: list[Element] = []
        for point, other in _PAIRS:
            even, odd = k.fma(d[2], -(other**2), d[4]), k.fma(d[1], -(other**2), d[3])
            paired += [k.fma(odd, point, even), k.fma(odd, -point, even)]
        return [at_end(*d[0::2]), *paired, at_end(*d[1::2])]

    def of_weights(self, g: Sequence[Element]) -> list[Element]:
        return [g[0], *(self.weights_at(g, point) for point in _POINTS), g[2]]

    def weights_at(self, g: Sequence[Element], point: Element | float) -> Element:
        k = g[0].builder
        return k.fma(g[1], point, k.fma(g[2], point * point, g[0]))

    def of_products(self, m: Sequence[Element]) -> list[Element]:
        results: list[Element] = []
        for power, end in enumerate((m[0] / (_A * _B) ** 2, None, None, m[5])):
            terms = [] if end is None else [end]
            for (point, other), plus, minus in zip(_PAIRS, m[1:5:2], m[2:5:2], strict=True):
                gain = point**power / (2 * point**2 * (point**2 - other**2))
                terms.append((plus - minus if power % 2 else plus + minus) * gain)
            results.append(sum(terms[1:], terms[0]))
        return results
