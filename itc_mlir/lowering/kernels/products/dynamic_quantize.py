"""Quantizes each group of a row by its own range."""

import numpy as np
from xdsl.dialects import math
from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I8, I32
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.general.copies import reshaped, with_dense_rows
from itc_mlir.lowering.kernels.general.reduction import Combiner, reduce_row
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.sizes import least

_CYCLES_PER_GROUP = 20


def is_dynamic_quantize(producer: Operation) -> bool:
    return isinstance(producer, itc.DynamicQuantizeOp)


def lower_dynamic_quantize(planner: KernelPlanner, op: Operation) -> None:
    assert isinstance(op, itc.DynamicQuantizeOp)
    size, view = op.group.value.data, planner.view(op.input)
    groups, row_major = view.size // size, tuple(range(len(view.shape)))
    source = with_dense_rows(planner, reshaped(planner, view, (groups, size)))
    values = planner.allocate(op.values, row_major).in_shape(groups, size)
    scales = planner.allocate(op.scales, row_major).in_shape(groups)
    tasks = least(groups, planner.threads_for(groups * _CYCLES_PER_GROUP))
    planner.launch("dynamic_quantize", (tasks,), _quantize, tasks, source, values, scales)


def _quantize(k: KernelBuilder, tasks: int, source: View, values: View, scales: View) -> None:
    """Two short loops, so that the processor overlaps the long chains of many groups."""
    groups, size = source.shape
    share = k.share(k.task[0], tasks, groups)
    for group in k.loop(share.start, share.stop):
        k.store(k.maximum(_peak(k, source[group]) / 127, float(np.finfo(F32).tiny)), scales, group)
    for group in k.loop(share.start, share.stop):
        scale = k.load(scales, group)
        for at, lanes in k.tiles(size, 2 * k.target.lanes):
            scaled = k.load(source, group, at, lanes=lanes) / scale
            k.store(k.round_to_grid(scaled, k.constant(0, I8)), values, group, at)


def _peak(k: KernelBuilder, row: View) -> Element:
    def magnitude(at: Position, lanes: int) -> Element:
        # As integers, magnitudes keep their order, and NaN is the largest.
        return k.load(row, at, lanes=lanes).apply(math.AbsFOp).read_as(I32)

    return reduce_row(k, Combiner("max", I32), row.size, magnitude).read_as(F32)
