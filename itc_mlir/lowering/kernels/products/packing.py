"""Weights in the order that a dense kernel reads them.

Each vector of output channels has its own contiguous column of words. A tile of any width reads
a few neighbouring columns, so variants of a model with other tiles still share the packed weights.
"""

from dataclasses import dataclass

import numpy as np

from itc_mlir.dialects.types import F32, Array
from itc_mlir.lowering.kernels.builder import View
from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.general.copies import copy
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.arithmetic import Product


@dataclass(frozen=True)
class Packed:
    words: View
    """`[batch, group, vector, run, word, lane]`. A run is a contiguous stretch of the input."""
    initial: View | None
    """`[plane, group, channel]`."""
    plain: View | None = None
    """Constant weights before packing, as `[group, channel, run, element]`."""


def pack(program: KernelPlanner, product: Product, weights: View, bias: View | None) -> Packed:
    """Pack `[batch, group, channel, run, element]` weights, now if they are constant."""
    lanes, name = program.target.lanes, weights.buffer.name
    groups, channels = weights.shape[1:3]
    if weights.array is None or (bias is not None and bias.array is None):
        words = _pack_at_run_time(program, weights)
        column = bias and _pack_at_run_time(program, bias.in_shape(1, groups, channels, 1, 1))
        return Packed(words, column and column.in_shape(1, groups, column.size // groups))
    word = product.depth * product.steps_per_word
    words = columns(product.pack(_padded(weights.array, 4, word)), 2, lanes)
    flat = weights.array[0].reshape(groups * channels, -1)
    initial = product.initial(flat, None if bias is None else bias.array)
    if initial is not None:
        initial = View.constant(
            _padded(initial.reshape(-1, groups, channels), 2, lanes), f"{name}.start"
        )
    return Packed(View.constant(words, name), initial, weights[0])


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


def _pack_at_run_time(program: KernelPlanner, weights: View) -> View:
    lanes = program.target.lanes
    batch, groups, channels, runs, elements = weights.shape
    words = View.allocate((batch, groups, ceil_div(channels, lanes), runs, elements, lanes), F32)
    whole, rest = divmod(channels, lanes)
    if rest:
        # Stale memory in the unused lanes could be subnormal, which is slow on some CPUs.
        last = words.narrowed(2, whole, 1)
        copy(program, View.constant(np.zeros((), F32)).broadcast_to(last.shape), last)
    for first, count, width in ((0, whole, lanes), (whole, 1, rest)):
        if count * width:
            part = weights.narrowed(2, first * lanes, count * width)
            source = part.in_shape(batch, groups, count, width, runs, elements).permuted(
                (0, 1, 2, 4, 5, 3)
            )
            copy(program, source, words.narrowed(2, first, count).narrowed(5, 0, width))
    return words
