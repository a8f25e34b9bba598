"""Chooses a weight's scales, and rounds it."""

from dataclasses import dataclass
from math import isqrt

import numpy as np

from itc_mlir.dialects.types import F16, F32, I4, I8, Array, integer_range
from itc_mlir.transforms.quantization.ranges import encoding

_SIGNED = {4: I4, 8: I8}
_SHRINKS = {4: (1.0, 0.92, 0.84, 0.76, 0.68, 0.6), 8: (1.0,)}
"""The shares of its full range that a weight's grid may span."""
_PANEL = 32
_DAMPING = 0.01


@dataclass(frozen=True, eq=False)
class Grid:
    """The values that a matrix may take. Each entry serves `span` neighbours in a row."""

    scale: Array
    zero_point: Array
    span: int

    def steps(self, matrix: Array) -> Array:
        """The matrix as unrounded integers."""
        spans = matrix.reshape(len(matrix), -1, self.span)
        steps = spans / self.scale[..., None] + self.zero_point.astype(F32)[..., None]
        return steps.reshape(matrix.shape)

    def rounded(self, steps: Array) -> Array:
        return np.rint(steps).clip(*integer_range(self.zero_point.dtype))

    def values(self, steps: Array) -> Array:
        spans = steps.reshape(len(steps), -1, self.span) - self.zero_point.astype(F32)[..., None]
        return (spans * self.scale[..., None]).reshape(steps.shape)


def choose_grid(matrix: Array, bits: int, granularity: str, span: int, power: Array) -> Grid:
    """Groups are asymmetric, and the rest symmetric. `power` weighs the error of each element."""
    spans = matrix.reshape(len(matrix), -1, span)
    low, high = spans.min(2), spans.max(2)
    if granularity == "tensor":
        low, high = low.min(keepdims=True), high.max(keepdims=True)
    grids = [_grid(low * k, high * k, bits, granularity, span) for k in _SHRINKS[bits]]
    if len(grids) == 1:
        return grids[0]
    errors = np.stack([_errors(matrix, grid, power) for grid in grids])
    best = (errors.sum(1, keepdims=True) if granularity == "tensor" else errors).argmin(0)
    shrink = np.array(_SHRINKS[bits], F32)[best]
    return _grid(low * shrink, high * shrink, bits, granularity, span)


def _grid(low: Array, high: Array, bits: int, granularity: str, span: int) -> Grid:
    scale, zero_point = encoding(low, high, bits, symmetric=granularity != "group")
    if granularity == "group":
        scale = _in_half_precision(scale)
    return Grid(scale, zero_point if granularity == "group" else np.zeros((), _SIGNED[bits]), span)


def _in_half_precision(scale: Array) -> Array:
    """Kernels then read scales as `f16`. A rare tiny one grows to the least normal."""
    half = np.finfo(F16)
    if scale.max() > half.max or np.median(scale) < half.smallest_normal:
        return scale
    return np.maximum(scale, half.smallest_normal).astype(F16).astype(F32)


def _errors(matrix: Array, grid: Grid, power: Array) -> Array:
    errors = grid.values(grid.rounded(grid.steps(matrix))) - matrix
    weighted = np.square(errors, out=errors).reshape(len(power), -1, matrix.shape[1])
    weighted *= power[:, None]
    return weighted.reshape(len(matrix), -1, grid.span).sum(2)


def balanced(matrix: Array, grid: Grid, steps: Array, means: Array) -> Array:
    """Round a few weights near ties the other way, so that a row's errors cancel on `means`.

    Unlike a correction of the bias, this holds for an input of any loudness. `means` has a row for
    each group of the layer.
    """
    means = means.astype(F32).repeat(len(matrix) // len(means), 0)
    errors, width = matrix - grid.values(steps), matrix.shape[1]
    excess = (errors * means).sum(1, keepdims=True)
    moves = np.sign(excess) * np.sign(means)
    sizes = np.broadcast_to(grid.scale, (len(matrix), width // grid.span)).repeat(grid.span, 1)
    gains = sizes * np.abs(means)
    helps = (gains > 0) & (gains < 2 * np.abs(excess)) & (grid.rounded(steps + moves) != steps)
    # What a move adds to the squared error, for each unit of the excess that it removes.
    prices = np.full_like(gains, np.inf)
    np.divide(sizes * (sizes - 2 * errors * moves), gains, out=prices, where=helps)
    # The excess is a sum of independent errors, so it grows as the root of their number.
    most, rows = min(width, 2 * isqrt(width)), np.arange(len(matrix))[:, None]
    cheapest = prices.argpartition(most - 1, 1)[:, :most]
    picks = rows, cheapest[rows, prices[rows, cheapest].argsort(1)]
    is_taken = helps[picks] & (gains[picks].cumsum(1) - gains[picks] / 2 < np.abs(excess))
    steps = steps.copy()
    steps[picks] += moves[picks] * is_taken
    return steps


def round_with_feedback(
    matrix: Array, grid: Grid, covariance: Array, samples: float, groups: int
) -> Array:
    """Round a column at a time, and let the later columns make up for the errors so far.

    This is the rounding of GPTQ (Frantar et al., 2022) in its LDL form (Chee et al., 2023).
    `covariance` is of the layer's input, in blocks, all of which advance together.
    """
    blocks, width, _ = covariance.shape
    # The strongest features go first, while the most others can still make up for them.
    order = np.argsort(-covariance.diagonal(axis1=1, axis2=2), axis=1, kind="stable")
    block = np.arange(blocks)[:, None]
    ordered = covariance[block[..., None], order[:, :, None], order[:, None, :]]
    feedback = _feedback(ordered, samples)

    def by_column(array: Array) -> Array:
        split = array.reshape(groups, -1, blocks // groups, width).transpose(0, 2, 3, 1)
        return split.reshape(blocks, width, -1)[block, order]

    steps = by_column(grid.steps(matrix))
    spread = np.broadcast_to(grid.scale, (len(matrix), matrix.shape[1] // grid.span))
    # One scale for a whole row cancels out.
    scales = by_column(spread.repeat(grid.span, 1)) if spread.shape[1] > 1 else None
    _round_columns(steps, scales, feedback, grid)
    restored = steps[block, order.argsort(1)].reshape(groups, blocks // groups, width, -1)
    return restored.transpose(0, 3, 1, 2).reshape(matrix.shape)


def _feedback(covariance: Array, samples: float) -> Array:
    """Entry `[k, j]` is how much of column `j`'s error to add to the later column `k`."""
    width = covariance.shape[1]
    variance = np.maximum(covariance.diagonal(axis1=1, axis2=2), 0)
    # With few samples most correlations are chance, and fitting them would hurt on other data.
    damping = variance * (width / samples) + _DAMPING * variance.mean(1, keepdims=True) + 1e-30
    damped = covariance + damping[:, :, None] * np.eye(width)
    try:
        lower = np.linalg.cholesky(damped[:, ::-1, ::-1])
    except np.linalg.LinAlgError:  # The input hardly varies, so its covariance is all rounding.
        return np.zeros(covariance.shape, F32)
    unit = lower / lower.diagonal(axis1=1, axis2=2)[:, None, :]
    return np.ascontiguousarray(unit[:, ::-1, ::-1].swapaxes(1, 2), F32)


def _round_columns(steps: Array, scales: Array | None, feedback: Array, grid: Grid) -> None:
    """Round `[blocks, columns, rows]` in place. Panels make most of the work large products."""
    errors = np.empty_like(steps)
    for first in range(0, steps.shape[1], _PANEL):
        panel = slice(first, min(first + _PANEL, steps.shape[1]))
        owed = feedback[:, panel, :first] @ errors[:, :first]
        for k in range(first, panel.stop):
            due = owed[:, k - first] + (feedback[:, k, None, first:k] @ errors[:, first:k])[:, 0]
            scale = 1 if scales is None else scales[:, k]
            rounded = grid.rounded(steps[:, k] + due / scale)
            errors[:, k] = (steps[:, k] - rounded) * scale
            steps[:, k] = rounded
