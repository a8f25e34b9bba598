"""Quantizes each group of a row by its own range, after the rotation that may come first."""

from functools import reduce
from math import prod

import numpy as np
from xdsl.dialects import math
from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I8, I32
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View, lanes_of
from itc_mlir.lowering.kernels.general.copies import reshaped, with_dense_rows
from itc_mlir.lowering.kernels.general.reduction import Combiner, reduce_row
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.sizes import is_fixed, least

_ELEMENTS_PER_CYCLE = 2
_LARGEST = Combiner("max", I32)


def is_dynamic_quantize(op: Operation) -> bool:
    if not isinstance(op, itc.HadamardOp):
        return isinstance(op, itc.DynamicQuantizeOp)
    reader = op.result.get_user_of_unique_use()
    return (
        isinstance(reader, itc.DynamicQuantizeOp)
        and reader is op.next_op
        and reader.along == op.along
        and reader.group.value.data % op.group.value.data == 0
        and is_fixed(*op.split_shape[op.along : op.along + 1])
    )


def lower_dynamic_quantize(planner: KernelPlanner, first: Operation) -> None:
    op, gain = first, None
    if isinstance(first, itc.HadamardOp):
        op, gain = first.next_op, with_dense_rows(planner, planner.view(first.gain))
    assert isinstance(first, itc.GroupwiseOp) and isinstance(op, itc.DynamicQuantizeOp)
    planner.covered = [*dict.fromkeys([first, op])]
    size, view = op.group.value.data, planner.view(first.input)
    order = (*(axis for axis in range(len(view.shape)) if axis != op.along), op.along)
    groups = view.shape[op.along] // size
    shape = prod(view.shape[axis] for axis in order[:-1]), groups, size
    source = with_dense_rows(planner, reshaped(planner, view.permuted(order), shape))
    values = planner.allocate(op.values, order).permuted(order).in_shape(*shape)
    scales = planner.allocate(op.scales, order).permuted(order).in_shape(*shape[:2])
    gains = gain and gain.in_shape(groups, size)
    tasks = least(shape[0], planner.threads_for(view.size // _ELEMENTS_PER_CYCLE))
    arguments = tasks, source, gains, first.group.value.data, values, scales
    planner.launch("dynamic_quantize", (tasks,), _quantize, *arguments)


def _quantize(
    k: KernelBuilder,
    tasks: int,
    source: View,
    gains: View | None,
    rotation: int,
    values: View,
    scales: View,
) -> None:
    """Two short loops, so that the processor overlaps the long chains of many groups."""
    rows, groups, size = source.shape
    share, rotated = k.share(k.task[0], tasks, rows), gains and k.scratch([groups, size], F32)
    for row in k.loop(share.start, share.stop):
        for group in k.loop(groups):
            if gains and rotated:
                peak = _rotate(k, source[row, group], gains[group], rotation, rotated[group])
            else:
                peak = _peak(k, source[row, group])
            k.store(k.maximum(peak / 127, float(np.finfo(F32).tiny)), scales, row, group)
        for group in k.loop(groups):
            scale = k.load(scales, row, group)
            for at, lanes in k.tiles(size, 4 * k.target.lanes):
                scaled = k.load(rotated or source[row], group, at, lanes=lanes) / scale
                k.store(k.round_to_grid(scaled, k.constant(0, I8)), values, row, group, at)


def _magnitude(x: Element) -> Element:
    """As integers, magnitudes keep their order, and NaN is the largest."""
    return x.apply(math.AbsFOp).read_as(I32)


def _peak(k: KernelBuilder, row: View) -> Element:
    def magnitude(at: Position, lanes: int) -> Element:
        return _magnitude(k.load(row, at, lanes=lanes))

    return reduce_row(k, _LARGEST, row.size, magnitude).read_as(F32)


def _rotate(k: KernelBuilder, row: View, gains: View, size: int, rotated: View) -> Element:
    """Store the rotated row, and give its largest magnitude."""
    lanes = min(size, k.target.lanes)
    peak, starts = k.variable(k.splat(0, I32, lanes)), range(0, size, lanes)
    for first in k.loop(0, row.size, size):
        pairs = ((k.load(x, first + at, lanes=lanes) for x in (row, gains)) for at in starts)
        vectors = _butterflies(k, [k.broadcast(x * gain, lanes) for x, gain in pairs])
        for at, vector in zip(starts, vectors, strict=True):
            k.store(vector, rotated, first + at)
        peak.value = reduce(_LARGEST.combine, map(_magnitude, vectors), peak.value)
    return k.across_lanes(peak.value, _LARGEST.combine).read_as(F32)


def _butterflies(k: KernelBuilder, vectors: list[Element]) -> list[Element]:
    """The fast Walsh-Hadamard transform: within each vector, and then between them."""
    lanes = lanes_of(vectors[0])
    one, minus_one = (k.splat(sign, F32, lanes) for sign in (1, -1))
    for gap in (1 << bit for bit in range(lanes.bit_length() - 1)):
        signs = k.shuffle(one, minus_one, [lanes * bool(lane & gap) for lane in range(lanes)])
        partners = [lane ^ gap for lane in range(lanes)]
        vectors = [k.fma(x, signs, k.shuffle(x, x, partners)) for x in vectors]
    for gap in (1 << bit for bit in range(len(vectors).bit_length() - 1)):
        pairs = [(n & gap, x, vectors[n ^ gap]) for n, x in enumerate(vectors)]
        vectors = [partner - x if is_high else x + partner for is_high, x, partner in pairs]
    return vectors
