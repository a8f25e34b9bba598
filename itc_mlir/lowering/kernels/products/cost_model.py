"""Ranks a dense layer's tilings by the cycles that they should take on a target."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from math import gcd

from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.products.tiles import (
    MOST_VECTORS,
    most_rows,
    step_cycles,
    tile_sizes,
)
from itc_mlir.lowering.kernels.products.tiling import Pixels, Problem, Tiling
from itc_mlir.support.targets import CACHE_LINE, Target

_OFFERED_TILES = 3
_MOST_ADDRESSES = 7
"""The integer registers that a tile can spare for its pixels."""
_TILE_CYCLES, _TASK_CYCLES = 15, 150
"""To enter and leave one."""
_EDGE_PENALTY = 1.003
"""Each kind of edge tile doubles the code, so it must earn a little."""
_CROWDING_PENALTY = 1.3
_USABLE_L2 = 0.6
_UNEVEN_FINISH = 0.15
"""The part of a task by which threads of unequal speed finish apart."""
# The parts of a transfer's time that arithmetic does not hide.
_EXPOSED_WEIGHTS, _EXPOSED_INPUTS, _EXPOSED_L2 = 0.05, 0.5, 0.1


@lru_cache(maxsize=1024)
def row_tiling(target: Target, problem: Problem) -> Tiling:
    """For a layer that is computed one row at a time."""
    tiles = (tile for tile in _register_tiles(target, problem) if tile.height == 1)
    return min(tiles, key=partial(compute_cycles, target, problem))


@lru_cache(maxsize=1024)
def ranked_tilings(target: Target, problem: Problem, threads: int, staged: bool) -> list[Tiling]:
    """The best tiling of each kind, fastest first. Tilings of one kind differ little."""
    tiles: dict[int, Tiling] = {}
    for tile in sorted(
        _register_tiles(target, problem), key=partial(compute_cycles, target, problem)
    ):
        tiles.setdefault(tile.vectors, tile)
    offered = list(tiles.values())[:_OFFERED_TILES]
    grids = (grid for tile in offered for grid in _grids(target, problem, tile, threads))
    kinds: dict[tuple[int, bool, bool], Tiling] = {}
    for grid in sorted(grids, key=partial(_cycles, target, problem, threads, staged)):
        kinds.setdefault((grid.vectors, grid.parts_outermost, grid.bands > 2 * threads), grid)
    return list(kinds.values())


def tiling_with(
    target: Target, problem: Problem, threads: int, staged: bool, fields: Mapping[str, int]
) -> Tiling:
    """The best of those that have these fields. ValueError lists the values that would do."""
    tiles = _register_tiles(target, problem)
    options = [grid for tile in tiles for grid in _grids(target, problem, tile, threads)]
    for name, value in fields.items():
        if value not in (allowed := sorted({getattr(option, name) for option in options})):
            raise ValueError(
                f"its tiling cannot have {name} = {value} on {target.name}, only {allowed}"
            )
        options = [option for option in options if getattr(option, name) == value]
    return min(options, key=partial(_cycles, target, problem, threads, staged))


@lru_cache(maxsize=4096)
def compute_cycles(target: Target, problem: Problem, tile: Tiling) -> float:
    """The estimated cycles on one thread, if the weights are already in its caches."""
    batch, height, width, _ = problem.geometry.output
    if problem.pixels is Pixels.RUN:
        height, width = 1, round_up(height * width, tile.width)
    in_l1 = tile.vectors * problem.column_bytes <= target.l1_bytes // 2
    step = partial(
        step_cycles, target, weights_in_l1=in_l1, cost=problem.cost, rereads=problem.rereads_weights
    )
    by_kind = [
        rows * columns * panels * (problem.steps * step(h * w * problem.planes, v) + _TILE_CYCLES)
        for h, rows in tile_sizes(height, tile.height, problem.varies[0])
        for w, columns in tile_sizes(width, tile.width, problem.varies[1])
        for v, panels in tile_sizes(problem.vectors(target), tile.vectors)
    ]
    cycles = batch * problem.groups * sum(by_kind) * _EDGE_PENALTY ** len(by_kind)
    return cycles * _CROWDING_PENALTY if _is_crowded(target, problem, tile) else cycles


def share_counts(units: int, threads: int) -> list[int]:
    """Sensible numbers of shares to divide `units` into."""
    doublings = (factor << shift for factor in (1, threads) for shift in range(units.bit_length()))
    return sorted({units, *(count for count in doublings if count < units)})


def _register_tiles(target: Target, problem: Problem) -> Iterator[Tiling]:
    _, height, width, _ = problem.geometry.output
    if problem.pixels is not Pixels.RECTANGLE:
        height, width = 1, max(width, _MOST_ADDRESSES) if problem.pixels is Pixels.RUN else width
    for vectors in range(1, min(problem.vectors(target), MOST_VECTORS) + 1):
        pixels = most_rows(target, vectors, problem.spare_registers) // problem.planes
        pixels = min(pixels, _MOST_ADDRESSES) if problem.pixels is Pixels.RUN else pixels
        for tile_width in range(1, min(width, pixels) + 1):
            for tile_height in range(1, min(height, pixels // tile_width) + 1):
                yield Tiling(tile_height, tile_width, vectors)


def _is_crowded(target: Target, problem: Problem, tile: Tiling) -> bool:
    """Whether a tile's pixels lie in so few cache sets that they evict each other."""
    way = target.l1_bytes // target.l1_ways
    stride = problem.geometry.input[3] * problem.element_bytes * problem.geometry.window.stride[1]
    sets = min(way // gcd(stride, way), way // CACHE_LINE)
    return ceil_div(tile.height * tile.width, sets) > target.l1_ways - 2


def _grids(target: Target, problem: Problem, tile: Tiling, threads: int) -> Iterator[Tiling]:
    rows = ceil_div(problem.geometry.output[1], tile.height)
    panels = ceil_div(problem.vectors(target), tile.vectors)
    for bands in share_counts(rows, threads):
        for parts in share_counts(problem.groups if problem.groups > 1 else panels, threads):
            for outermost in (False, True) if bands > 1 and parts > 1 else (parts > 1,):
                yield replace(tile, bands=bands, parts=parts, parts_outermost=outermost)


def _cycles(target: Target, problem: Problem, threads: int, staged: bool, tiling: Tiling) -> float:
    """The time until the slowest thread is done."""
    batch, height = problem.geometry.output[:2]
    tasks, rows = batch * tiling.bands * tiling.parts, tiling.band_rows(height)
    own = ceil_div(tasks, threads)
    compute = (
        compute_cycles(target, problem, Tiling(tiling.height, tiling.width, tiling.vectors)) / tasks
    )
    if problem.pixels is Pixels.RUN:  # Each band ends in a whole tile.
        width = problem.geometry.output[2]
        compute *= (
            round_up(rows * width, tiling.width)
            / rows
            * height
            / round_up(height * width, tiling.width)
        )
    # With several tasks each, threads even out their shares by taking each other's.
    busy = compute * (own if tasks < 4 * threads else tasks / threads)
    if threads > 1:
        busy += compute * (rows * tiling.bands / height - 1 + _UNEVEN_FINISH)
    staging = 1.5 * problem.input_bytes(rows) / target.l2_bytes_per_cycle if staged else 0
    return busy + _stalls(target, problem, tiling, own, compute) + own * (staging + _TASK_CYCLES)


def _stalls(target: Target, problem: Problem, tiling: Tiling, tasks: int, compute: float) -> float:
    """The cycles that a thread waits for data during its tasks, each of `compute` cycles."""
    weights = problem.weight_bytes(target) / tiling.parts
    inputs = problem.input_bytes(tiling.band_rows(problem.geometry.output[1]))
    panel = tiling.vectors * problem.column_bytes
    weight_reads, input_reads = _reads_from_outside(target, problem, tiling, tasks)
    # A panel is prefetched during the one before, which takes several tiles to go smoothly.
    fetch = weights / target.shared_bytes_per_cycle
    exposed = _EXPOSED_WEIGHTS + 1 / tiling.tiles_in_band(problem.geometry.output, problem.pixels)
    stalls = weight_reads * max(fetch - compute, min(1, exposed) * fetch)
    stalls += (panel + _EXPOSED_INPUTS * input_reads * inputs) / target.shared_bytes_per_cycle
    if inputs > target.l1_bytes // 2:
        stalls += _EXPOSED_L2 * tasks * weights / panel * inputs / target.l2_bytes_per_cycle
    return stalls


def _reads_from_outside(
    target: Target, problem: Problem, tiling: Tiling, tasks: int
) -> tuple[float, float]:
    """How many times a thread reads a task's weights, and a task's inputs, from beyond its L2."""
    weights = problem.weight_bytes(target) / tiling.parts
    inputs = problem.input_bytes(tiling.band_rows(problem.geometry.output[1]))
    panel, room = tiling.vectors * problem.column_bytes, target.l2_bytes * _USABLE_L2
    all_bands = problem.geometry.output[0] * tiling.bands
    if tiling.parts_outermost:
        parts, bands = ceil_div(tasks, all_bands), min(tasks, all_bands)
        # The panel that a task prefetches and the last task's inputs are still in the cache too.
        weights_stay = weights + panel + 2 * inputs < room
        inputs_stay = bands * inputs + 2 * panel < room
    else:
        parts, bands = min(tasks, tiling.parts), ceil_div(tasks, tiling.parts)
        weights_stay, inputs_stay = parts * weights + inputs < room, True
    input_reads = bands if inputs_stay else tasks
    if inputs + 2 * panel > room:
        input_reads = tasks * max(1, weights / panel)
    return parts if weights_stay else tasks, input_reads
