"""Tilings for dynamic shapes: tiles are chosen for typical sizes, and tasks are split per call."""

from dataclasses import replace
from math import gcd, prod

from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.layer import Geometry
from itc_mlir.lowering.kernels.products.tiling import Problem, Tiling
from itc_mlir.support.sizes import Axes, Dim, greatest, is_fixed, least
from itc_mlir.support.targets import Target

FEW_ROWS = 48
"""With fewer, reading the weights takes longer than multiplying, so threads share those out."""
_SHORTEST_SIDE = 7
_CACHE_SHARES = 4
"""A band's inputs may take one of this many parts of the L2 cache."""


def usual_rows(axes: Axes, rows: Dim) -> int:
    """The row count to tile for: the example's, but at least `FEW_ROWS` if it is dynamic."""
    return rows if is_fixed(rows) else max(axes.typical(rows), FEW_ROWS)


def usual_geometry(axes: Axes, geometry: Geometry) -> Geometry:
    """A batch that varies counts as one image, which is the hardest to share among threads."""
    batch, *space, _ = geometry.output
    is_column, inputs, outputs = space[1] == 1, list[int](), list[int]()
    for axis, extent in enumerate(space):
        size = usual_rows(axes, extent) if is_column else max(axes.typical(extent), _SHORTEST_SIDE)
        outputs.append(extent if is_fixed(extent) else size)
        growth = (outputs[-1] - axes.typical(extent)) * geometry.window.stride[axis]
        inputs.append(axes.typical(geometry.input[1 + axis]) + growth)
    batch = batch if is_fixed(batch) else 1
    return Geometry(
        (batch, *inputs, geometry.input[3]), (batch, *outputs, geometry.output[3]), geometry.window
    )


def for_each_call(
    tiling: Tiling, problem: Problem, geometry: Geometry, target: Target, threads: int
) -> Tiling:
    """Adapt the task grid to a call's dynamic sizes. Bands grow until they fill the cache."""
    if is_fixed(*geometry.output):
        return tiling
    row_bytes = problem.input_bytes(2) - problem.input_bytes(1)
    fitting = target.l2_bytes // _CACHE_SHARES // row_bytes
    tallest = max(tiling.band_rows(problem.geometry.output[1]), fitting)
    bands = greatest(tiling.bands, ceil_div(geometry.output[1], round_up(tallest, tiling.height)))
    if geometry.output[0] == 1 or not is_fixed(geometry.output[0]):
        bands = round_up(bands, threads // gcd(threads, tiling.parts))
    bands = least(bands, ceil_div(geometry.output[1], tiling.height))
    panels = ceil_div(problem.vectors(target), tiling.vectors)
    parts_if_few = min(threads, problem.groups if problem.groups > 1 else panels)
    many = least(1, prod(geometry.output[:3]) // FEW_ROWS)
    parts = parts_if_few + many * (tiling.parts - parts_if_few)
    return replace(tiling, bands=1 + many * (bands - 1), parts=parts)
