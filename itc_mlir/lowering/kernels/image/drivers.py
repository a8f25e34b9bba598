"""Runs a single dense layer in bands of rows, or a fused chain of layers row by row."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import prod

from itc_mlir.dialects.types import FLOATS
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, View
from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.expression import Expression
from itc_mlir.lowering.kernels.general.copies import with_dense_rows
from itc_mlir.lowering.kernels.image.staging import SlidingRows, StagedRows, row_writer
from itc_mlir.lowering.kernels.image.winograd import run_winograd, winograd_plans
from itc_mlir.lowering.kernels.layer import RowLayer, Rows
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.cost_model import ranked_tilings
from itc_mlir.lowering.kernels.products.dense import Ahead, DenseLayer, Tile
from itc_mlir.lowering.kernels.products.tiling import Pixels, Tiling
from itc_mlir.lowering.kernels.products.varying import for_each_call
from itc_mlir.sizes import greatest, is_fixed, least
from itc_mlir.targets import CACHE_LINE

_ROWS_PER_HALO_ROW = 14
"""A strip recomputes the rows that it shares with its neighbours, so it should not be short."""


def run_dense(planner: KernelPlanner, layer: DenseLayer, image: Expression, output: View) -> None:
    target, problem, staged = planner.target, layer.problem, _readable(layer, image) is None
    vectors = ceil_div(output.shape[3], target.lanes)
    compute = (
        prod(layer.usual.output[:3]) * vectors * problem.steps / target.multiply_adds_per_cycle
    )
    fetch = problem.weight_bytes(target) / target.shared_bytes_per_cycle
    threads = (
        planner.threads_for(int(compute + fetch)) if is_fixed(output.size) else planner.threads
    )
    options = [
        *winograd_plans(target, layer, threads),
        *ranked_tilings(target, problem, threads, staged),
    ]
    match planner.choose((problem, staged), options):
        case Tiling() as tiling:
            tiling = for_each_call(tiling, problem, layer.geometry, target, threads)
            grid = (output.shape[0], tiling.bands, tiling.parts)
            planner.launch(
                layer.kind,
                (grid[2], *grid[:2]) if tiling.parts_outermost else grid,
                _multiply_band,
                *(image, layer, tiling, output),
                multiply_adds=layer.multiply_adds,
                integer=layer.dtype not in FLOATS,
            )
        case plan:
            rows = image.mapped(lambda v: with_dense_rows(planner, v) if v.strides[3] else v)
            run_winograd(planner, layer, plan, rows, output)


def _multiply_band(
    k: KernelBuilder, image: Expression, layer: DenseLayer, tiling: Tiling, output: View
) -> None:
    k.contract = True
    n, band, part = (*k.task[1:], k.task[0]) if tiling.parts_outermost else k.task
    rows, direct = (
        k.share(band, tiling.bands, output.shape[1], tiling.height),
        _readable(layer, image),
    )
    source = direct[n].__getitem__ if direct else _stage_band(k, layer, tiling, image, n, rows)
    for tile in layer.tiles(k, tiling, n, rows, part, layer.problem.pixels is Pixels.RUN):
        _prefetch_residuals(k, layer, tile)
        ahead = _next_weights(k, layer, tiling, tile)
        layer.compute_tile(k, tile, source, output[n].__getitem__, ahead)


def run_by_rows(
    planner: KernelPlanner, layers: Sequence[RowLayer], image: Expression, output: View
) -> None:
    """Run a chain in which each layer computes rows on demand, so only a few rows are stored."""
    batch, height = output.shape[:2]
    work = sum(layer.multiply_adds for layer in layers)
    reads = sum(prod(layer.geometry.output) * prod(layer.geometry.window.size) for layer in layers)
    threads = planner.threads_for(greatest(work, reads) // planner.target.lanes // 2)
    per_image = ceil_div(
        threads if is_fixed(threads) else planner.threads, layers[0].usual.input[0]
    )
    if per_image > 1:
        per_image *= greatest(1, least(4, height // (per_image * _ROWS_PER_HALO_ROW)))
    strips, kind = least(height, per_image), "_".join(layer.kind for layer in layers)
    planner.launch(
        kind,
        (batch, strips),
        _compute_strip,
        *(image, layers, strips, output),
        multiply_adds=work,
        integer=layers[0].dtype not in FLOATS,
    )


def _compute_strip(
    k: KernelBuilder, image: Expression, layers: Sequence[RowLayer], strips: int, output: View
) -> None:
    k.contract = True
    n, strip = k.task
    direct, write = _readable(layers[0], image), row_writer(k, image, n)
    for layer in layers:
        if layer is layers[0] and direct:
            write = partial(_write_from_image, k, layer, direct, n)
        else:
            write = partial(_write_from_ring, k, layer, SlidingRows(k, layer, write), n)
    rows = k.share(strip, strips, output.shape[1])
    for y in k.loop(rows.start, rows.stop):
        write(y, output[n, y])


def _write_from_image(
    k: KernelBuilder, layer: RowLayer, image: View, n: Position, y: Position, row: View
) -> None:
    layer.compute_row(k, image[n].__getitem__, row, n, y)


def _write_from_ring(
    k: KernelBuilder, layer: RowLayer, ring: SlidingRows, n: Position, y: Position, row: View
) -> None:
    layer.compute_row(k, ring.advance_to(y), row, n, y)


def _readable(layer: RowLayer, image: Expression) -> View | None:
    """A view of the input if the layer can read it directly, or None if it must be staged."""
    view = image.plain_view
    as_it_is = not layer.geometry.is_padded and layer.staged_dtype == layer.dtype
    return view if view and as_it_is and layer.can_read(view) else None


def _stage_band(
    k: KernelBuilder, layer: DenseLayer, tiling: Tiling, image: Expression, n: Position, rows: Span
) -> Rows:
    geometry, write = layer.geometry, row_writer(k, image, n)
    staged = StagedRows(k, layer, geometry.input_rows(tiling.band_rows(geometry.output[1])), write)
    top = geometry.input_row(rows.start, 0)
    for row in k.loop(top, geometry.input_row(rows.stop - 1, 0) + geometry.input_rows(1)):
        staged.stage(row - top, row)
    return lambda row: staged.rows[row - top]


def _prefetch_residuals(k: KernelBuilder, layer: DenseLayer, tile: Tile) -> None:
    """A tile reads a little of many rows, which the CPU's own prefetcher does not foresee."""
    for view in layer.epilogue.views.values():
        if any(view.strides[1:3]) and view.strides[3] == 1:
            lines = range(0, tile.channels, CACHE_LINE // view.dtype.itemsize)
            for (y, x), at in product(tile.pixels, lines):
                k.prefetch(view, tile.n, y, x, layer.first_channel(tile) + at)


def _next_weights(k: KernelBuilder, layer: DenseLayer, tiling: Tiling, tile: Tile) -> Ahead | None:
    """This tile's share of the next panel, which should reach the cache before it is needed."""
    problem, panel = layer.problem, layer.panel(k, tile)
    tiles = tiling.tiles_in_band(layer.geometry.output, problem.pixels)
    if tiles == 1 or problem.weight_bytes(k.target) < k.target.l1_bytes:
        return None
    share = ceil_div(tiling.vectors * problem.column_bytes // 4, tiles)
    if not is_fixed(share):  # Then each step prefetches once.
        share = least(share, problem.steps * CACHE_LINE // 4)
    return Ahead(panel.offset + panel.size + tile.number * share, ceil_div(share, problem.steps))
