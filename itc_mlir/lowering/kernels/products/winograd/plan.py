"""Decides whether Winograd's method is faster for a layer, and chooses its tiling."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd, prod

from itc_mlir.dialects.types import FLOATS, I8, U8, Shape
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.products.cost_model import (
    compute_cycles,
    ranked_tilings,
    share_counts,
)
from itc_mlir.lowering.kernels.products.dense import DenseLayer
from itc_mlir.lowering.kernels.products.tiles import most_rows, step_cycles, tile_sizes
from itc_mlir.lowering.kernels.products.tiling import Problem
from itc_mlir.lowering.kernels.products.winograd.arithmetic import OUTPUTS, POINTS, Arithmetic
from itc_mlir.lowering.kernels.products.winograd.floats import Floats
from itc_mlir.lowering.kernels.products.winograd.integers import Integers
from itc_mlir.support.sizes import is_fixed, least
from itc_mlir.support.targets import Target

# In vector operations, for one vector of channels.
_INPUT_TRANSFORM, _WEIGHT_TRANSFORM, _OUTPUT_TRANSFORM = 300, 100, 300
_TAP_READS = 42
_OFFERED_PLANS = 7
_USABLE_L2 = 0.7
_LEAST_FLOAT_GAIN = 1.1
"""The direct sum rounds less, so it wins a close call."""


@dataclass(frozen=True)
class WinogradTiling:
    """A task is one band of patches, each of 4x4 outputs, and one part of the output channels."""

    bands: int
    parts: int
    patches: int
    """In each band. The last may have fewer."""
    rows: int
    """The register tile is this many patches by `vectors`."""
    vectors: int
    block: int
    """The words of input channels whose transformed weights are in the L1 cache together."""


def patch_grid(output: Shape) -> Shape:
    return (output[0], ceil_div(output[1], OUTPUTS), ceil_div(output[2], OUTPUTS))


def arithmetic_for(target: Target, layer: DenseLayer) -> Arithmetic:
    if layer.dtype in FLOATS:
        return Floats()
    return Integers(int(layer.fill), cost=1.5 if target.pair_dot else 1)


def winograd_plans(target: Target, layer: DenseLayer, threads: int) -> list[WinogradTiling]:
    """The most promising plans, if they beat the direct sum."""
    window, weights = layer.geometry.window, layer.packed.plain
    fits = (window.size, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
    if not fits or weights is None:
        return []
    if isinstance(arithmetic := arithmetic_for(target, layer), Integers):
        has_dot = target.pair_dot or target.byte_dot == "u8"
        bytewise = has_dot and (layer.dtype, weights.dtype) == (U8, I8)
        if not (bytewise and all(map(arithmetic.is_exact_for, weights.read()))):
            return []
    return _ranked_plans(
        target, _one_group(layer), arithmetic, threads // gcd(threads, layer.groups)
    )


def _one_group(layer: DenseLayer) -> Problem:
    return replace(layer.problem, geometry=layer.usual.of_group(layer.groups), groups=1)


@lru_cache(maxsize=256)
def _ranked_plans(
    target: Target, problem: Problem, arithmetic: Arithmetic, threads: int
) -> list[WinogradTiling]:
    def cycles(plan: WinogradTiling) -> float:
        tasks = ceil_div(plan.bands * plan.parts, threads)
        return tasks * _task_cycles(target, problem, arithmetic, plan)

    direct = compute_cycles(target, problem, ranked_tilings(target, problem, threads, True)[0])
    ranked = sorted(_plans(target, problem, arithmetic, threads), key=cycles)
    kinds = {(plan.vectors, plan.block): plan for plan in reversed(ranked)}
    best = sorted(kinds.values(), key=cycles)[:_OFFERED_PLANS]
    gain = _LEAST_FLOAT_GAIN if isinstance(arithmetic, Floats) else 1
    return [plan for plan in best if cycles(plan) * gain < direct / threads]


def for_each_call(
    plan: WinogradTiling, layer: DenseLayer, target: Target, threads: int
) -> WinogradTiling:
    """Adapt the band count to dynamic sizes, so that each band's patches fit the cache."""
    total = prod(patch_grid(layer.geometry.output))
    if is_fixed(total):
        return plan
    fitting = int(_USABLE_L2 * target.l2_bytes) // _patch_bytes(
        target, _one_group(layer), arithmetic_for(target, layer), plan
    )
    step = threads // gcd(threads, plan.parts * layer.groups)
    patches = plan.patches if plan.bands > step else max(plan.patches, fitting)
    return replace(
        plan, bands=least(total, round_up(ceil_div(total, patches), step)), patches=patches
    )


def _patch_bytes(
    target: Target, problem: Problem, arithmetic: Arithmetic, plan: WinogradTiling
) -> int:
    words = problem.geometry.input[3] // arithmetic.depth
    return POINTS**2 * (4 * words + plan.vectors * target.vector_bytes)


def _plans(
    target: Target, problem: Problem, arithmetic: Arithmetic, threads: int
) -> Iterator[WinogradTiling]:
    total, channels = prod(patch_grid(problem.geometry.output)), problem.geometry.input[3]
    spare = int(arithmetic.cost > 1)
    for vectors in range(1, min(4, problem.vectors(target)) + 1):
        most = target.l1_bytes // 2 // (POINTS * vectors * target.vector_bytes)
        blocks = [
            n
            for n in range(target.lanes, max(most, target.lanes) + 1, target.lanes)
            if channels % (n * arithmetic.depth) == 0
        ]
        for patches in (
            {ceil_div(total, bands) for bands in share_counts(total, threads)} if blocks else ()
        ):
            rows = ceil_div(patches, ceil_div(patches, most_rows(target, vectors, spare)))
            for parts in share_counts(ceil_div(problem.vectors(target), vectors), threads):
                for block in blocks[-2:]:
                    yield WinogradTiling(
                        ceil_div(total, patches), parts, patches, rows, vectors, block
                    )


def _task_cycles(
    target: Target, problem: Problem, arithmetic: Arithmetic, plan: WinogradTiling
) -> float:
    words, rate = problem.geometry.input[3] // arithmetic.depth, target.multiply_adds_per_cycle
    panels = ceil_div(ceil_div(problem.vectors(target), plan.vectors), plan.parts)
    vectors = panels * plan.vectors
    # Sums leave the registers after each block of channels.
    step = sum(
        count
        * (
            step_cycles(target, rows, plan.vectors, True, arithmetic.cost)
            + (2 * rows * plan.vectors + 10) / plan.block
        )
        for rows, count in tile_sizes(plan.patches, plan.rows)
    )
    transforms = plan.patches * (
        words / target.lanes * _INPUT_TRANSFORM + vectors * _OUTPUT_TRANSFORM
    )
    cycles = (
        panels * words * POINTS**2 * step
        + (transforms + words * vectors * _WEIGHT_TRANSFORM) / rate
    )
    # The taps are reread for each row of points, which is slow unless they stay in L1 as well.
    if (9 + POINTS) * plan.block * plan.vectors * target.vector_bytes > 0.7 * target.l1_bytes:
        cycles += words * vectors * _TAP_READS * target.vector_bytes / target.l2_bytes_per_cycle
    held = plan.patches * _patch_bytes(target, problem, arithmetic, plan)
    spilled = max(0, held - _USABLE_L2 * target.l2_bytes) * panels
    return cycles + (spilled + 0.3 * vectors * problem.column_bytes) / target.shared_bytes_per_cycle
