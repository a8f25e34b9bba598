"""Exact Winograd convolution on 8-bit integers, with interpolation points ±1 and ±2.

Transformed inputs are at most 100 * 255 in magnitude and weights 49 * 128, so both fit `i16`. The
output transform avoids fractions, and gives 576 = 9 * 64 times the sum, modulo 2**32. The 9 is
removed by its modular inverse and the 64 by a shift, so the sum must fit in the other 26 bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from itc_mlir.dialects.types import I8, I16, I32, U32, Array
from itc_mlir.lowering.kernels.builder import KernelBuilder
from itc_mlir.lowering.kernels.products.winograd.arithmetic import Arithmetic
from itc_mlir.lowering.scalar import Element

_SHIFT = 6
_ONE_NINTH = int(np.array(pow(9, -1, 2**32), U32).view(I32))


@dataclass(frozen=True)
class Integers(Arithmetic):
    zero_point: int
    cost: float

    dtype, depth = I32, 2
    paired_points = np.array([1, -1, 2, -2], I16)

    def is_exact_for(self, weights: Array) -> bool:
        """Whether the sums fit whatever the input. `weights` is `[channel, run, element]`."""
        positive, negative = (np.maximum(w, 0).sum((1, 2)) for w in (weights, -weights.astype(I16)))
        up, down = 255 - self.zero_point, self.zero_point
        largest = np.maximum(positive * up + negative * down, positive * down + negative * up)
        return bool(largest.max() < 2 ** (31 - _SHIFT))

    def multiply_add(self, x: Element, weight: Element, total: Element) -> Element:
        assert isinstance(total.builder, KernelBuilder)
        return total.builder.dot("i16", total, x, weight)

    def of_inputs(self, d: Sequence[Element]) -> list[Element]:
        even, odd = d[4] - d[2], d[3] - d[1]
        near = d[4] - (d[2] << 2), d[3] - (d[1] << 2)
        first, last = (d[0] - d[2] << 2) + even, (d[5] - d[3]) - (odd << 2)
        return [first, *_sum_and_difference(*near), *_sum_and_difference(even, odd + odd), last]

    def of_weights(self, g: Sequence[Element]) -> list[Element]:
        near, far = (g[0] + g[2], g[1]), (g[0] + (g[2] << 2), g[1] + g[1])
        return [g[0], *_sum_and_difference(*near), *_sum_and_difference(*far), g[2]]

    def weights_at(self, g: Sequence[Element], point: Element) -> Element:
        return (g[2] * point + g[1]) * point + g[0]

    def of_products(self, m: Sequence[Element]) -> list[Element]:
        near_even, near_odd = (x << 2 for x in _sum_and_difference(m[1], m[2]))
        far_even, far_odd = _sum_and_difference(m[3], m[4])
        return [
            m[0] * 6 + far_even - near_even,
            (far_odd << 1) - near_odd,
            (far_even << 2) - near_even,
            (far_odd << 3) - near_odd + m[5] * 24,
        ]

    def input(self, x: Element) -> Element:
        return x.to(I16) - self.zero_point

    def weight(self, k: KernelBuilder, taps: Element) -> Element:
        return k.reinterpret(taps, I8).to(I16)

    def output(self, total: Element) -> Element:
        return total * _ONE_NINTH >> _SHIFT


def _sum_and_difference(a: Element, b: Element) -> tuple[Element, Element]:
    return a + b, a - b
