"""What detectors add to convolutions: suppressing boxes, and sampling between pixels."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from math import inf, prod

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import I64
from itc_mlir.importers.graph import products
from itc_mlir.importers.graph.control import counted, loop, repeat
from itc_mlir.importers.graph.indexing import checked, coordinate_rows, scatter_rows, selected_by
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Operand, Value
from itc_mlir.importers.onnx.converters.reductions import reduced
from itc_mlir.importers.onnx.converters.windows import conv_window
from itc_mlir.importers.onnx.registry import Node, converts
from itc_mlir.importers.onnx.shapes import sizes_in, with_shape
from itc_mlir.support.sizes import greatest, least


def _columns(x: Value) -> list[Value]:
    return [x.narrow(-1, n, 1).reshape(x.shape[:-1]) for n in range(x.shape[-1])]


@converts("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: int,
) -> Value:
    """It visits each class that has candidates, and compares only those."""
    builder, (batch, classes, count) = node.builder, scores.shape
    if scores.size == 0:
        return builder.constant(np.empty((0, 3)), I64)
    boxes = with_shape(boxes, (batch, count, 4)).reshape([batch * count, 4])
    (known,) = (sizes_in(most) or [count]) if most else [0]
    most, overlap = (
        builder.value(x or 0, dtype).reshape(())
        for x, dtype in ((most, I64), (overlap, scores.dtype))
    )
    rows = scores.reshape([batch * classes, count])
    passes = rows > least_score.reshape(()) if least_score else rows.eq(rows)
    busy = selected_by(reduced("max", passes, [1]))

    def one_class(number: Value, total: Value, kept: Value) -> list[Value]:
        row = busy.gather(number, 0)
        candidates = selected_by(passes.gather(row, 0))
        own = boxes.gather(candidates + row / classes * count, 0)
        scored = rows.gather(row, 0).gather(candidates, 0)
        found, picks = _suppressed(own, scored, most, overlap, bool(center_point_box))
        chosen = candidates.gather(picks.narrow(0, 0, counted(found, candidates.size)), 0)
        return [
            total + found,
            scatter_rows(kept, chosen.positions(0) + total, chosen + row * count, None),
        ]

    zero, room = builder.constant(0, I64), batch * classes * least(greatest(known, 0), count)
    total, kept = repeat(0, busy.size, [zero, zero.broadcast([room + 1])], one_class)
    return coordinate_rows(kept.narrow(0, 0, counted(total, room)), scores)


def _suppressed(
    boxes: Value, scores: Value, most: Value, overlap: Value, is_centred: bool
) -> list[Value]:
    """How many boxes are kept, and their numbers from the best on, followed by spare entries."""
    a, b, c, d = _columns(boxes)
    spans = (
        [(a - c / 2, a + c / 2), (b - d / 2, b + d / 2)]
        if is_centred
        else [(a.minimum(c), a.maximum(c)), (b.minimum(d), b.maximum(d))]
    )
    areas = reduce(Value.__mul__, (high - low for low, high in spans))
    at, builder = scores.positions(0), scores.builder

    def goes_on(found: Value, _: Value, is_live: Value) -> Value:
        return (found < most) & is_live.reduce("max", [0]).reshape(())

    def keep_best(found: Value, picks: Value, is_live: Value) -> list[Value]:
        live = scores.maximum(np.finfo(scores.dtype).min).where(is_live, -inf)
        best = builder.add(itc.ArgReduceOp, "max", live, 0).reshape(())
        sides = (
            high.minimum(high.gather(best, 0)) - low.maximum(low.gather(best, 0))
            for low, high in spans
        )
        shared = reduce(Value.__mul__, (side.maximum(0) for side in sides))
        is_covered = (shared > 0) & (shared / (areas + areas.gather(best, 0) - shared) > overlap)
        return [found + 1, best.where(at.eq(found), picks), is_live & ~is_covered & at.ne(best)]

    return loop([builder.constant(0, I64), at, at >= 0], goes_on, keep_best)[:2]


def _corners(
    pixels: Value, plane: Operand, places: Sequence[Value], space: Sequence[int]
) -> list[Value]:
    """The weighted neighbours of each place, from `[pixels, channels]`. Those outside are zero."""
    terms = list[Value]()
    for corner in product((0, 1), repeat=len(space)):
        number, weight = pixels.builder.value(plane, I64), pixels.like(1)
        for place, side, extent in zip(places, corner, space, strict=True):
            whole = place.apply(itc.FloorOp) + side
            is_inside = (whole >= 0) & (whole < extent)
            weight = weight * (1 - abs(place - whole)).where(is_inside, 0)
            number = number * extent + whole.where(is_inside, 0).cast(I64)
        terms.append(pixels.gather(number, 0) * weight.reshape([*weight.shape, 1]))
    return terms


@converts("RoiAlign")
def roi_align(
    node: Node,
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    is_centred, count, space = (
        coordinate_transformation_mode == "half_pixel",
        rois.shape[0],
        x.shape[2:],
    )
    left, top, right, bottom = (
        n.along(0, 5) * spatial_scale - 0.5 * is_centred for n in _columns(rois)
    )
    places, is_used, is_inside, samples = (
        list[Value](),
        node.builder.constant(True),
        node.builder.constant(True),
        x.like(1),
    )
    for axis, (low, high, bins) in enumerate(
        [(top, bottom, output_height), (left, right, output_width)]
    ):
        width = (high - low if is_centred else (high - low).maximum(1)) / bins
        each = x.like(sampling_ratio) if sampling_ratio > 0 else width.apply(itc.CeilOp).maximum(0)
        most = (
            sampling_ratio
            if sampling_ratio > 0
            else counted(each.flatten().pad(0, 0, 1, 1).reduce("max", [0]) - 1, None) + 1
        )
        number, step = (
            x.like(node.builder.arange(n)).along(at + axis, 5) for n, at in ((bins, 1), (most, 3))
        )
        place = low + number * width + (step + 0.5) * width / each.maximum(1)
        is_used, is_inside = (
            is_used & (step < each),
            is_inside & (place >= -1) & (place <= space[axis]),
        )
        places.append(place.maximum(0).minimum(space[axis] - 1))
        samples = samples * each
    pixels = x.move_axis(1, -1).reshape([x.size // x.shape[1], x.shape[1]])
    terms = _corners(
        pixels, checked(with_shape(images, (count,)), x.shape[0]).along(0, 5), places, space
    )
    values = reduce(Value.maximum if mode == "max" else Value.__add__, terms)
    is_inside, is_used, samples = (y.reshape([*y.shape, 1]) for y in (is_inside, is_used, samples))
    values = values.where(is_inside, 0).where(is_used, -inf if mode == "max" else 0)
    if mode == "max":
        pooled = values.reduce("max", [3, 4]).where(samples > 0, 0)
    else:
        pooled = values.reduce("sum", [3, 4]) / samples.maximum(1)
    return pooled.reshape([count, output_height, output_width, x.shape[1]]).move_axis(3, 1)


@converts("DeformConv")
def deform_conv(
    node: Node,
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    _kernel_shape: Sequence[int] = (),
) -> Value:
    window = conv_window(x, weight, strides=strides, dilations=dilations, pads=pads)
    (batch, channels, *space), taps = x.shape, prod(window.size)
    grid, rank, arange = window.output_size(x.shape[2:]), len(space), node.builder.arange
    refuse_if(channels != weight.shape[1] * group, "its weight does not fit its channels")
    offsets = with_shape(offsets, (batch, offset_group * taps * rank, *grid))
    shape, places = [batch * offset_group, taps, *grid], list[Value]()
    moves = _columns(offsets.reshape([*shape[:2], rank, *grid]).move_axis(2, -1))
    for axis, move in enumerate(moves):
        starts = (
            arange(grid[axis]).along(axis, rank) * window.stride[axis] - window.pad_before[axis]
        )
        within = np.indices(window.size)[axis].reshape(-1, *[1] * rank) * window.dilation[axis]
        places.append(move + (starts + within))
    planes = x.reshape([shape[0], channels // offset_group, prod(space)]).move_axis(1, 2)
    pixels = planes.reshape([shape[0] * prod(space), planes.shape[2]])
    values = reduce(
        Value.__add__, _corners(pixels, arange(shape[0]).along(0, len(shape)), places, space)
    )
    if mask:
        values = values * with_shape(mask, (batch, offset_group * taps, *grid)).reshape([*shape, 1])
    columns = values.move_axis(-1, 1).reshape([batch, group, prod(weight.shape[1:]), prod(grid)])
    y = products.matmul(
        weight.reshape([group, weight.shape[0] // group, columns.shape[2]]), columns
    )
    y = y.reshape([batch, weight.shape[0], *grid])
    return y + bias.along(1, y.rank) if bias else y
