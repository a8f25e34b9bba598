"""Weights small enough that products with bytes can be summed in 16 bits, whatever the input.

Without VNNI, x86 multiplies bytes in pairs, and each pair's sum saturates at 16 bits. It cannot if
the pair's weights sum to at most 128 in magnitude. Four such sums, one from each step of a block,
can also be added before they are widened, if their eight weights' magnitudes sum to at most 255:
with the inputs centred on 128, the total is then within 255 * 128.
"""

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I16, Array, shape_of

BLOCK_STEPS, STEP_INPUTS = 4, 4
_PAIR_LIMIT, _BLOCK_LIMIT = 128, 255
_ROUNDING_MARGIN = 1.015


def run_count(op: itc.WeightedOp) -> int:
    """Into how many contiguous runs of a channels-last input a filter falls."""
    if not isinstance(op, itc.ConvOp):
        return 1
    (rows, *columns), window = op.window.size, op.window
    is_merged = op.groups.value.data == 1 and window.dilation[1:] == (1,)
    return rows if is_merged else rows * int(np.prod(columns))


def has_headroom(runs: Array) -> bool:
    """For integers whose last axis is a run."""
    return bool(_fullness(_blocks(runs.astype(I16))).max() <= 1)


def scale_for_headroom(op: itc.WeightedOp, steps: Array) -> Array:
    """By how much each row's scale must grow. `steps` is the weight as an unrounded matrix."""
    fullness = _fullness(_blocks(_runs(op, steps))).reshape(len(steps), -1)
    return np.maximum(fullness.max(1, keepdims=True) * _ROUNDING_MARGIN, 1).astype(F32)


def within_headroom(op: itc.WeightedOp, steps: Array) -> Array:
    """Shrink the few blocks that rounding has taken past a limit."""
    blocks = _blocks(runs := _runs(op, steps))
    fullness = _fullness(blocks)
    *block, half = over = np.nonzero(fullness > 1)
    if not len(half):
        return steps
    place = (*block, slice(None), half)
    blocks[place] = np.trunc(blocks[place] / fullness[over][:, None, None])
    taps = blocks.reshape(*runs.shape[:2], -1)[..., : runs.shape[2]]
    return taps.reshape(len(steps), -1, shape_of(op.weight)[1]).swapaxes(1, 2).reshape(steps.shape)


def _runs(op: itc.WeightedOp, matrix: Array) -> Array:
    by_channel = matrix.reshape(len(matrix), shape_of(op.weight)[1], -1)
    return by_channel.swapaxes(1, 2).reshape(len(matrix), run_count(op), -1)


def _blocks(runs: Array) -> Array:
    """A copy as `[..., block, step, half, member of a pair]`."""
    missing = -runs.shape[-1] % (BLOCK_STEPS * STEP_INPUTS)
    padded = np.pad(runs, [(0, 0)] * (runs.ndim - 1) + [(0, missing)])
    return padded.reshape(*runs.shape[:-1], -1, BLOCK_STEPS, 2, 2)


def _fullness(blocks: Array) -> Array:
    """The share of the nearer limit that each half of each block takes."""
    # NumPy is slow along short axes, so they go outermost.
    first, second = np.moveaxis(blocks, (-1, -3, -2), (0, 1, 2)).copy()
    pairs, total = abs(first + second).max(0), (abs(first) + abs(second)).sum(0, blocks.dtype)
    shares = np.maximum(pairs / F32.type(_PAIR_LIMIT), total / F32.type(_BLOCK_LIMIT))
    return np.moveaxis(shares, 0, -1)
