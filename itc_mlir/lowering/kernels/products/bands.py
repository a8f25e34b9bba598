"""Plans a product, and runs it in bands of rows."""

from collections.abc import Mapping
from itertools import product
from math import prod

from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import FLOATS
from itc_mlir.lowering.kernels.builder import KernelBuilder, View
from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.expression import Expression, members_of
from itc_mlir.lowering.kernels.general.copies import with_dense_rows
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.cost_model import ranked_tilings, tiling_with
from itc_mlir.lowering.kernels.products.dense import Ahead, DenseLayer, Tile
from itc_mlir.lowering.kernels.products.tiling import Pixels, Tiling
from itc_mlir.lowering.kernels.products.varying import for_each_call
from itc_mlir.lowering.kernels.products.winograd import (
    LineTiling,
    line_plans,
    run_lines,
    run_winograd,
    winograd_plans,
)
from itc_mlir.lowering.kernels.staging import readable, staged_band
from itc_mlir.support.errors import FormatError
from itc_mlir.support.sizes import is_fixed, least
from itc_mlir.support.targets import CACHE_LINE


def run_dense(
    planner: KernelPlanner,
    layer: DenseLayer,
    image: Expression,
    output: View,
    by_hand: Mapping[str, int] | None = None,
) -> None:
    target, problem, staged = planner.target, layer.problem, readable(layer, image) is None
    vectors = ceil_div(output.shape[3], target.lanes)
    compute = (
        prod(layer.usual.output[:3]) * vectors * problem.steps / target.multiply_adds_per_cycle
    )
    fetch = problem.weight_bytes(target) / target.shared_bytes_per_cycle
    threads = (
        planner.threads_for(int(compute + fetch)) if is_fixed(output.size) else planner.threads
    )
    options = [
        *line_plans(target, layer),
        *winograd_plans(target, layer, threads),
        *ranked_tilings(target, problem, threads, staged),
    ]
    if by_hand:
        try:
            options = [tiling_with(target, problem, threads, staged, by_hand)]
        except ValueError as error:
            raise FormatError(f"{describe(members_of(planner.covered[-1])[0])}: {error}") from None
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
        case LineTiling() as plan:
            run_lines(planner, layer, plan, image, output)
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
        readable(layer, image),
    )
    most = tiling.band_rows(output.shape[1])
    source = direct[n].__getitem__ if direct else staged_band(k, layer, image, n, rows, most)
    for tile in layer.tiles(k, tiling, n, rows, part, layer.problem.pixels is Pixels.RUN):
        _prefetch_residuals(k, layer, tile)
        ahead = _next_weights(k, layer, tiling, tile)
        layer.compute_tile(k, tile, source, output[n].__getitem__, ahead)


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
