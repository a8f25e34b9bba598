"""Packs weights in the order that a dense kernel reads them.

Each vector of output channels has its own contiguous column of 32-bit words. A tile of any width
reads a few neighbouring columns, so variants with different tilings share the packed weights.
"""

from dataclasses import dataclass, field

import numpy as np

from itc_mlir.dialects.types import F32, Array
from itc_mlir.lowering.kernels.builder import View
from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.general.copies import copy
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.arithmetic import Product, accumulator_dtype


@dataclass(frozen=True)
class Packed:
    words: View
    """`[batch, group, vector, run, word, lane]`. A run is a contiguous stretch of the input."""
    steps: int
    """In each run."""
    initial: View | None
    """`[plane, group, channel]`."""
    plain: View | None = field(default=None, compare=False)
    """Constant weights before packing, as `[group, channel, run, element]`. Only plans see them."""


def pack(
    planner: KernelPlanner, product: Product, weights: View, bias: View | None, zero_point: int = 0
) -> Packed:
    """Pack `[batch, group, channel, run, element]` weights, at run time if they must be."""
    lanes, name = planner.target.lanes, weights.buffer.name
    batch, groups, channels, runs, elements = weights.shape
    if not all(view.is_constant for view in (weights, bias) if view is not None):
        words = _pack_at_run_time(planner, weights)
        column = bias and _pack_at_run_time(planner, bias.in_shape(1, groups, channels, 1, 1))
        return Packed(words, elements, column and column.in_shape(1, groups, column.size // groups))
    word = product.depth * product.steps_per_word
    steps = ceil_div(elements, word) * product.steps_per_word
    words = View.deferred(
        (batch, groups, ceil_div(channels, lanes), runs, product.words(steps), lanes),
        accumulator_dtype(product),
        name,
        lambda: columns(product.pack(_padded(weights.read(), 4, word)), 2, lanes),
    )
    initial = product.initial(weights[0], bias and bias.read(), zero_point)
    if initial is not None:
        initial = View.constant(
            _padded(initial.reshape(-1, groups, channels), 2, lanes), f"{name}.start"
        )
    return Packed(words, steps, initial, weights[0])


def columns(array: Array, axis: int, lanes: int) -> Array:
    """Split the output channels into vectors, whose lanes become the last axis."""
    padded = _padded(array, axis, lanes)
    split = padded.reshape(*padded.shape[:axis], -1, lanes, *padded.shape[axis + 1 :])
    return np.moveaxis(split, axis + 1, -1)


def _padded(array: Array, axis: int, multiple: int) -> Array:
    missing = -array.shape[axis] % multiple
    return (
        np.pad(array, [(0, missing * (n == axis)) for n in range(array.ndim)]) if missing else array
    )


def _pack_at_run_time(planner: KernelPlanner, weights: View) -> View:
    lanes = planner.target.lanes
    batch, groups, channels, runs, elements = weights.shape
    words = View.allocate((batch, groups, ceil_div(channels, lanes), runs, elements, lanes), F32)
    whole, rest = divmod(channels, lanes)
    if rest:
        # Stale memory in the unused lanes could be subnormal, which is slow on some CPUs.
        last = words.narrowed(2, whole, 1)
        copy(planner, View.constant(np.zeros((), F32)).broadcast_to(last.shape), last)
    for first, count, width in ((0, whole, lanes), (whole, 1, rest)):
        if count * width:
            part = weights.narrowed(2, first * lanes, count * width)
            source = part.in_shape(batch, groups, count, width, runs, elements).permuted(
                (0, 1, 2, 4, 5, 3)
            )
            copy(planner, source, words.narrowed(2, first, count).narrowed(5, 0, width))
    return words
