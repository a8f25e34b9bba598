"""Resizing, and sampling at the points of a grid."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, F64, I64
from itc_mlir.importers.graph.indexing import indexed
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.resizing import interpolated, nearest, tap_weights
from itc_mlir.importers.graph.values import GraphBuilder, Value
from itc_mlir.importers.onnx import shapes
from itc_mlir.importers.onnx.registry import Node, converts
from itc_mlir.importers.onnx.shapes import (
    axes_within,
    floats,
    scaled_size,
    with_shape,
)
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import Dim

_TIE = 1e-6
"""ONNX Runtime finds positions in float32, and takes one this near to halfway for a tie."""
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "floor": lambda x: x.apply(itc.FloorOp),
    "ceil": lambda x: x.apply(itc.CeilOp),
    "round_prefer_floor": lambda x: (x.cast(F64) - (0.5 + _TIE)).apply(itc.CeilOp),
    "round_prefer_ceil": lambda x: (x.cast(F64) + (0.5 + _TIE)).apply(itc.FloorOp),
}
_GRID_CUBIC = -0.75


@converts("Resize Upsample")
def resize(
    node: Node,
    x: Value,
    roi: Value | None = None,
    scales: Any = None,
    sizes: Value | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str | None = None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    if node.opset < 11:  # There is no region yet, so the scales come second.
        roi, scales = None, scales or roi
    refuse_if(mode not in ("nearest", "linear", "cubic"), f"{mode=} is unknown")
    refuse_if(mode != "nearest" and not x.is_float, "it interpolates integers")
    chosen = range(x.rank) if axes is None else axes_within(x.rank, axes)
    targets = _targets([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    is_crop, is_outside = coordinate_transformation_mode == "tf_crop_and_resize", None
    refuse_if(is_crop and not (sizes and sizes.size), "it crops, and has scales in place of sizes")
    # ONNX Runtime copies a tensor whose shape stays, whatever the scales are.
    changes = [size - x.shape[axis] for axis, (size, _) in zip(chosen, targets, strict=True)]
    if not is_crop and all(change == 0 for change in changes):
        return x
    may_stay = all(factor and 1 <= factor < 2 for _, factor in targets)
    for number, (axis, (size, factor)) in enumerate(zip(chosen, targets, strict=True)):
        extent = x.shape[axis]
        if size == extent and factor in (None, 1) and not is_crop:
            continue
        region = (
            roi.cast(F32).reshape([2, len(chosen)]).narrow(1, number, 1)
            if is_crop and roi
            else None
        )
        source = _sources(
            node.builder, extent, size, factor, coordinate_transformation_mode, region
        )
        if may_stay:
            growth = node.builder.value(sum(changes), I64)
            source = source.where(growth > 0, node.builder.arange(size))
        if is_crop:
            beyond = ((source < 0) | (source > extent - 1)).along(axis, x.rank)
            is_outside = is_outside | beyond if is_outside else beyond
        if mode == "nearest":
            rounding = nearest_mode or ("ceil" if (factor or 1) < 1 else "floor")
            refuse_if(rounding not in _ROUNDINGS, f"the nearest mode {rounding} is unknown")
            x = nearest(x, axis, _ROUNDINGS[rounding](source))
            continue
        whole, scale = (
            source.apply(itc.FloorOp),
            min(factor or size / extent, 1) if antialias else 1,
        )
        weights = tap_weights(source - whole, cubic_coeff_a if mode == "cubic" else None, scale)
        if exclude_outside:
            weights = {
                n: w.where((whole >= -n) & (whole < extent - n), 0) for n, w in weights.items()
            }
        if exclude_outside or antialias:
            total = reduce(Value.__add__, weights.values())
            weights = {offset: weight / total for offset, weight in weights.items()}
        x = interpolated(x, axis, whole, weights)
    return x.where(~is_outside, extrapolation_value) if is_outside else x


def _targets(
    extents: Sequence[Dim], scales: Any, sizes: Value | None, policy: str
) -> list[tuple[Dim, float | None]]:
    """Each axis's new size, and its scale unless that is the ratio of the sizes."""
    if sizes and sizes.size:
        wanted = shapes.extents(sizes)
        if policy == "stretch":
            return [(size, None) for size in wanted]
        factor = (min if policy == "not_larger" else max)(map(operator.truediv, wanted, extents))
        return [(int(extent * factor + 0.5), factor) for extent in extents]
    pairs = zip(extents, floats(scales, "scales"), strict=True)
    return [(scaled_size(extent, factor), factor) for extent, factor in pairs]


def _sources(
    builder: GraphBuilder,
    extent: Dim,
    size: Dim,
    factor: float | None,
    mode: str,
    region: Value | None,
) -> Value:
    """Where in the input each output lies."""
    at, before, after = (builder.value(n, F32) for n in (builder.arange(size), extent, size))
    scale = after / before if factor is None else at.like(factor)
    centred = (at + 0.5) / scale - 0.5
    match mode:
        case "asymmetric":
            return at / scale
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred.where(after > 1, 0)
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "half_pixel_symmetric":
            offset = before / 2 * (1 - after / (before * scale))
            return ((at.cast(F64) + 0.5) / scale + offset - 0.5).cast(F32)
        case "align_corners":
            # The standard's own tests and ONNX Runtime disagree on this.
            is_rounded = factor and factor % 1 and not np.isclose(extent * factor, size)
            refuse_if(is_rounded, "it aligns corners, and its scale gives no whole size")
            return at * (before - 1) / (after - 1).maximum(1)
        case "tf_crop_and_resize" if region:
            start, end = (region.narrow(0, side, 1).reshape(()) for side in (0, 1))
            span = (end - start) * (before - 1)
            return (at * span / (after - 1)).where(after > 1, span / 2) + start * (before - 1)
    raise UnsupportedError(f"the coordinate transformation {mode} is unknown")


@converts("GridSample")
def grid_sample(
    node: Node, x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int
) -> Value:
    mode, space = mode.removeprefix("bi"), x.shape[2:]
    refuse_if(not x.is_float, "it interpolates integers")
    refuse_if(mode not in ("nearest", "linear", "cubic"), f"{mode=} is unknown")
    grid = with_shape(x.like(grid), (x.shape[0], *grid.shape[1:-1], len(space)))

    def brought_in(at: Value, extent: Dim) -> Value:
        if padding_mode == "reflection":
            low, span = (0, at.like(extent - 1)) if align_corners else (-0.5, at.like(extent))
            at = (span - abs(span - abs(at - low).fmod(2 * span))).where(span > 0, 0) + low
        return at.maximum(0).minimum(extent - 1).where(at.eq(at), 0)

    def taps(axis: int, extent: Dim) -> list[tuple[Value, Value]]:
        unit = (grid.narrow(-1, len(space) - 1 - axis, 1).reshape(grid.shape[:-1]) + 1) / 2
        at = unit * (extent - 1) if align_corners else unit * extent - 0.5
        at = at if padding_mode == "zeros" or mode == "cubic" else brought_in(at, extent)
        whole = at.apply(itc.RoundOp if mode == "nearest" else itc.FloorOp)
        cubic = _GRID_CUBIC if mode == "cubic" else None
        weights = {0: at.like(1)} if mode == "nearest" else tap_weights(at - whole, cubic)
        if padding_mode == "zeros":
            weights = {
                n: w.where((whole >= -n) & (whole < extent - n), 0) for n, w in weights.items()
            }
        return [(brought_in(whole + n, extent).cast(I64), w) for n, w in weights.items()]

    pixels, terms = x.move_axis(1, -1), list[Value]()
    batch = node.builder.arange(x.shape[0]).along(0, grid.rank - 1)
    for corner in product(*map(taps, range(len(space)), space)):
        weight = reduce(Value.__mul__, (weight for _, weight in corner))
        read = indexed(pixels, [batch, *(index for index, _ in corner)])
        terms.append(read * weight.reshape([*weight.shape, 1]))
    return reduce(Value.__add__, terms).move_axis(-1, 1)
