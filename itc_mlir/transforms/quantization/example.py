"""What one run of the float model shows of each layer's input."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, Array
from itc_mlir.ir.interpreter import interpret
from itc_mlir.transforms.quantization.layers import find_layers
from itc_mlir.transforms.quantization.statistics import is_mask

_MOST_ROWS = 256
_LEAST_NOISE_SIDE = 16
_WHITE = 0.1
"""Neighbours in a picture or a sound are far more alike than this."""


@dataclass(frozen=True)
class Example:
    rows: dict[str, Array] = field(default_factory=dict)
    """By layer name, some of the rows or pixels that it read, as `[rows, channels]`."""
    is_made_up: bool = False
    """A made-up picture shows the channels' means, but misleads about which are loud."""


def observe(module: ModuleOp, inputs: Sequence[Array]) -> tuple[tuple[Array, ...], Example]:
    """The results, and what the run saw. An image of noise is no guide, so another stands in."""
    reading, parts = (
        defaultdict[SSAValue, dict[str, int]](dict),
        defaultdict[str, list[Array]](list),
    )
    for layer in find_layers(module):
        for op in layer.ops:
            reading[op.input][layer.name] = 1 if isinstance(op, itc.ConvOp) else -1

    def keep(value: SSAValue, array: Array) -> None:
        for name, axis in reading.get(value, {}).items():
            parts[name].append(_some_rows(array, axis))

    if is_noise := any(map(_is_noise, inputs)):
        results = interpret(module, *inputs)
        interpret(
            module, *(_like_a_picture(x) if _is_noise(x) else x for x in inputs), observe=keep
        )
    else:
        results = interpret(module, *inputs, observe=keep)
    kept = {name: rows for name in parts if len(rows := np.concatenate(parts[name]))}
    return results, Example(kept, is_noise)


def _some_rows(array: Array, axis: int) -> Array:
    """Padding repeats one row, which counts once. Rows of zeros or with masks tell nothing."""
    last = np.atleast_2d(np.moveaxis(array, axis, -1))
    count = last.size // last.shape[-1]
    picks = np.random.default_rng(0).choice(count, min(count, _MOST_ROWS), replace=False)
    rows = last[np.unravel_index(picks, last.shape[:-1])]
    rows = rows[rows.any(1) & ~is_mask(rows).any(1)]
    return rows[np.unique(np.square(rows).sum(1), return_index=True)[1]]


def _is_noise(x: Array) -> bool:
    if x.dtype != F32 or x.ndim != 4 or min(x.shape[2:]) < _LEAST_NOISE_SIDE or is_mask(x).any():
        return False
    x = x - x.mean()
    return bool(abs((x[..., 1:] * x[..., :-1]).mean()) < _WHITE * x.var())


def _like_a_picture(x: Array) -> Array:
    """Its amplitude falls with frequency, and its channels are alike, as in natural images."""
    height, width = x.shape[2:]
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    white = x - x.mean()
    spectrum = np.fft.rfft2(white + 4 * white.mean(1, keepdims=True))
    pink = np.fft.irfft2(spectrum / np.maximum(frequency, 1 / max(height, width)), (height, width))
    return (pink * (x.std() / pink.std()) + x.mean()).astype(F32)
