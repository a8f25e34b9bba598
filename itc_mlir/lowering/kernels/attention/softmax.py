"""A softmax over blocks of keys: each block has its own peak, and they are merged in order.

The kernels for one token and for a prompt both follow this arithmetic, so that a query's result is
the same bits in either. A score is a chain of multiply-adds over the features of the scaled query.
A block's sum and its weighted values are chains over its keys. A hidden key adds zero to them, and
a hidden block changes nothing.
"""

from math import inf

from itc_mlir.lowering.kernels.builder import KernelBuilder
from itc_mlir.lowering.kernels.builder.approximations import exp_of_nonpositive
from itc_mlir.lowering.scalar import Element


def shift_for(k: KernelBuilder, peak: Element) -> Element:
    """Until a query has seen a key its peak is -inf, and subtracting that would give NaN."""
    return k.select(k.compare("eq", peak, -inf), 0, peak)


def merged_peak(k: KernelBuilder, old: Element, new: Element) -> tuple[Element, Element, Element]:
    """The higher peak, and the factors that bring the sums under each of the two to it."""
    peak = k.larger(new, old)
    shift = shift_for(k, peak)
    return peak, exp_of_nonpositive(old - shift), exp_of_nonpositive(new - shift)


def merged(k: KernelBuilder, old: Element, decay: Element, new: Element, gain: Element) -> Element:
    return k.fma(new, gain, old * decay)


def normalizer(k: KernelBuilder, total: Element, if_blind: float = 0) -> Element:
    return k.select(k.compare("eq", total, 0), if_blind, 1 / total)
