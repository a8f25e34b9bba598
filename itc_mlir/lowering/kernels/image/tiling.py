"""How a dense layer is cut into register tiles and tasks. What it computes is in `dense.py`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd, prod

from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.image.layer import Geometry
from itc_mlir.lowering.kernels.tiles import most_rows, step_cycles, tile_sizes
from itc_mlir.targets import CACHE_LINE, Target

_MOST_VECTORS = 8
_OFFERED_TILES = 3
_TILE_CYCLES = 15
"""To enter and leave a tile's loops."""
_TASK_CYCLES = 150
_EDGE_PENALTY = 1.003
"""Each kind of edge tile doubles the code, so it must earn a little."""


@dataclass(frozen=True)
class Problem:
    geometry: Geometry
    groups: int
    steps: int
    """In each sum."""
    column_bytes: int
    """The weights of one vector of output channels."""
    element_bytes: int
    planes: int = 1
    spare_registers: int = 0

    def vectors(self, target: Target) -> int:
        """In each group."""
        return ceil_div(self.geometry.output[3] // self.groups, target.lanes)

    def weight_bytes(self, target: Target) -> int:
        return self.groups * self.vectors(target) * self.column_bytes

    def input_bytes(self, output_rows: int) -> int:
        geometry = self.geometry
        return (
            geometry.input_rows(output_rows)
            * geometry.padded_width
            * geometry.input[3]
            * self.element_bytes
        )


@dataclass(frozen=True)
class Tiling:
    """A register tile, and a grid of tasks: bands of rows by parts of the output channels."""

    height: int
    width: int
    vectors: int
    bands: int = 1
    parts: int = 1
    parts_outermost: bool = False
    """Whether a thread's tasks share their weights, and not their pixels."""

    def band_rows(self, problem: Problem) -> int:
        """In the tallest band."""
        height = problem.geometry.output[1]
        return min(height, ceil_div(ceil_div(height, self.height), self.bands) * self.height)


@lru_cache(maxsize=1024)
def row_tiling(target: Target, problem: Problem) -> Tiling:
    """For a layer that is computed one row at a time."""
    tiles = (tile for tile in _register_tiles(target, problem) if tile.height == 1)
    return min(tiles, key=lambda tile: compute_cycles(target, problem, tile))


@lru_cache(maxsize=1024)
def ranked_tilings(target: Target, problem: Problem, threads: int, staged: bool) -> list[Tiling]:
    """Promising tilings, from the fastest by the cost model."""
    tiles = sorted(
        _register_tiles(target, problem), key=lambda t: compute_cycles(target, problem, t)
    )
    # The best tile of each width, since those of one width differ little.
    widths = list({tile.vectors: tile for tile in reversed(tiles)}.values())
    kept = sorted(widths, key=tiles.index)[:_OFFERED_TILES]
    cycles = {
        grid: _cycles(target, problem, grid, threads, staged)
        for tile in kept
        for grid in _grids(target, problem, tile, threads)
    }
    # Likewise, the best grid of each kind.
    kinds: dict[tuple[int, bool, bool], Tiling] = {}
    for grid in sorted(cycles, key=cycles.__getitem__):
        kinds.setdefault((grid.vectors, grid.parts_outermost, grid.bands > 2 * threads), grid)
    return list(kinds.values())


def _register_tiles(target: Target, problem: Problem) -> Iterator[Tiling]:
    _, height, width, _ = problem.geometry.output
    for vectors in range(1, min(problem.vectors(target), _MOST_VECTORS) + 1):
        pixels = most_rows(target, vectors, problem.spare_registers) // problem.planes
        for tile_width in range(1, min(width, pixels) + 1):
            for tile_height in range(1, min(height, pixels // tile_width) + 1):
                yield Tiling(tile_height, tile_width, vectors)


@lru_cache(maxsize=4096)
def compute_cycles(target: Target, problem: Problem, tile: Tiling) -> float:
    """On one thread, with the weights in its own caches."""
    batch, height, width, _ = problem.geometry.output
    kinds = [
        (h * w, v, rows * columns * panels)
        for h, rows in tile_sizes(height, tile.height)
        for w, columns in tile_sizes(width, tile.width)
        for v, panels in tile_sizes(problem.vectors(target), tile.vectors)
    ]
    in_l1 = tile.vectors * problem.column_bytes <= target.l1_bytes // 2
    total = sum(
        count
        * (problem.steps * step_cycles(target, pixels * problem.planes, v, in_l1) + _TILE_CYCLES)
        for pixels, v, count in kinds
    )
    return (
        batch
        * problem.groups
        * total
        * _EDGE_PENALTY ** len(kinds)
        * _crowding(target, problem, tile)
    )


def _crowding(target: Target, problem: Problem, tile: Tiling) -> float:
    """The slowdown when a tile's pixels lie in so few cache sets that they evict each other."""
    way = target.l1_bytes // target.l1_ways
    stride = problem.geometry.input[3] * problem.element_bytes * problem.geometry.window.stride[1]
    sets = min(way // gcd(stride, way), way // CACHE_LINE)
    return 1.3 if ceil_div(tile.height * tile.width, sets) > target.l1_ways - 2 else 1


def _grids(target: Target, problem: Problem, tile: Tiling, threads: int) -> Iterator[Tiling]:
    rows = ceil_div(problem.geometry.output[1], tile.height)
    panels = (
        problem.groups if problem.groups > 1 else ceil_div(problem.vectors(target), tile.vectors)
    )
    for bands in share_counts(rows, threads):
        for parts in share_counts(panels, threads):
            for outermost in (False, True) if bands > 1 and parts > 1 else (parts > 1,):
                yield replace(tile, bands=bands, parts=parts, parts_outermost=outermost)


def share_counts(units: int, threads: int) -> list[int]:
    """Sensible numbers of shares to divide `units` into."""
    doublings = (factor << shift for factor in (1, threads) for shift in range(units.bit_length()))
    return sorted({units, *(count for count in doublings if count < units)})


def _cycles(target: Target, problem: Problem, tiling: Tiling, threads: int, staged: bool) -> float:
    """The time until the slowest thread is done."""
    batch, height = problem.geometry.output[:2]
    bands, parts = batch * tiling.bands, tiling.parts
    tasks, rows = bands * parts, tiling.band_rows(problem)
    own = ceil_div(tasks, threads)
    compute = compute_cycles(target, problem, tiling) / tasks
    weights, inputs = problem.weight_bytes(target) / parts, problem.input_bytes(rows)
    # Tasks are nearly equal, and taking another thread's tasks evens out all but a part of one.
    busy = compute * (own if tasks < 4 * threads else tasks / threads)
    busy += (compute * (rows * tiling.bands / height - 0.85)) * (threads > 1)
    # What a thread has read stays in its L2 cache only while that has room.
    room = target.l2_bytes * 0.6
    panel = tiling.vectors * problem.column_bytes
    if tiling.parts_outermost:
        own_parts, own_bands = ceil_div(own, bands), min(own, bands)
        weight_reads = own_parts if weights + inputs < room or bands == 1 else own
        input_reads = own_bands if own_bands * inputs + 2 * panel < room else own
    else:
        own_parts, own_bands = min(own, parts), ceil_div(own, parts)
        weight_reads = own_parts if own_parts * weights + inputs < room else own
        input_reads = own_bands
    if inputs + 2 * panel > room:
        input_reads = own * max(1, weights / panel)
    # Weights are prefetched, so reading them takes time only where there is too little to compute.
    fetch = weights / target.shared_bytes_per_cycle
    stalls = (
        weight_reads * (max(0, fetch - compute) + 0.1 * fetch)
        + panel / target.shared_bytes_per_cycle
    )
    stalls += 0.5 * input_reads * inputs / target.shared_bytes_per_cycle
    staging = own * inputs / target.l2_bytes_per_cycle * 1.5 if staged else 0
    if inputs > target.l1_bytes // 2:
        stalls += 0.1 * own * weights / panel * inputs / target.l2_bytes_per_cycle
    return busy + stalls + staging + own * _TASK_CYCLES


def tiles_in_band(problem: Problem, tiling: Tiling) -> int:
    width = problem.geometry.output[2]
    return prod((ceil_div(tiling.band_rows(problem), tiling.height), ceil_div(width, tiling.width)))
