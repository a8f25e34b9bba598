"""Interpolation, as weighted gathers along one axis at a time.

Which inputs an output reads, and with what weights, is measured by running PyTorch's own kernel on
comb-shaped inputs. That keeps its roundings and short cuts, which differ between modes and sizes.
Where the sizes vary, the model computes them by the same formulas.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, F64, U8, Array, Shape
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.resizing import interpolated, nearest, tap_weights
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.torch.converters.registry import Call, converts
from itc_mlir.importers.torch.private import overload_of
from itc_mlir.support.sizes import NeedsFixedSize, is_fixed, symbols_in

_OPS = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
_EXACT_IN_FLOAT32 = 2**24
_CUBIC = -0.75


@converts(_OPS + " ".join(f"{name}.vec" for name in _OPS.split()))
def interpolate(call: Call, x: Value, *options: Any) -> Value:
    is_nearest, space = "nearest" in call.name, x.shape[2:]
    refuse_if(x.dtype == U8 and not is_nearest, "PyTorch interpolates uint8 in fixed point")
    if not is_fixed(*space, *call.shape[2:]):
        return _computed(call, x, options)
    refuse_if(max(space) > _EXACT_IN_FLOAT32, "the input is too long")

    def resize(probe: Array) -> Array:
        dtype = x.dtype if x.is_float else F32
        return call.op(torch.from_numpy(probe.astype(dtype, order="C")), *options).numpy()

    for axis in range(2, x.rank):
        taps = _taps_per_output(call.name, x.shape[axis], call.shape[axis])
        positions, weights = _measure(resize, space, axis - 2, taps)
        terms = [_gather(x, row, axis) for row in positions]
        if not is_nearest:
            factors = (x.like(row).along(axis, x.rank) for row in weights)
            terms = [term * factor for term, factor in zip(terms, factors, strict=True)]
        x = reduce(Value.__add__, terms)
    return x


def _taps_per_output(name: str, extent: int, size: int) -> int:
    """At least as many neighbouring inputs as one output reads."""
    taps = 1 if "nearest" in name else 4 if "cubic" in name else 2
    if name.endswith("_aa"):
        taps = taps * -(-extent // size) + 1
    return min(taps, extent)


def _measure(
    resize: Callable[[Array], Array], space: Shape, axis: int, taps: int
) -> tuple[Array, Array]:
    """`[taps, outputs]` positions and weights along one axis of space.

    Comb `c` has a tooth at every position that is `c` modulo `taps`, so an output meets only one of
    its teeth. Teeth of height one give that tooth's weight, and numbered teeth then tell which.
    """
    others = tuple(2 + other for other in range(len(space)) if other != axis)

    def response(comb: Array) -> Array:
        probe = np.broadcast_to(np.expand_dims(comb, (0, 1, *others)), (1, 1, *space))
        corner = tuple(0 if n in (0, 1, *others) else slice(None) for n in range(probe.ndim))
        return resize(probe)[corner].copy()

    tooth, phase = np.divmod(np.arange(space[axis]), taps)
    combs = [phase == comb for comb in range(taps)]
    weights = np.stack([response(comb) for comb in combs])
    numbered = np.stack([response(comb * tooth) for comb in combs])
    teeth = np.divide(numbered, weights, out=np.zeros_like(weights), where=weights != 0)
    positions = teeth.round().astype(np.int64) * taps + np.arange(taps)[:, None]
    # A tap without weight still spreads a NaN, so it must read where PyTorch's does.
    heaviest = np.take_along_axis(positions, weights.argmax(0)[None], 0)
    first = heaviest - (taps - 1) // 2
    idle = first + (np.arange(taps)[:, None] - first) % taps if taps in (2, 4) else heaviest
    return np.where(weights != 0, positions, idle).clip(0, space[axis] - 1), weights


def _gather(x: Value, positions: Array, axis: int) -> Value:
    is_identity = np.array_equal(positions, np.arange(x.shape[axis]))
    return x if is_identity else x.gather(positions, axis)


def _computed(call: Call, x: Value, options: Sequence[Any]) -> Value:
    is_nearest, rank = "nearest" in call.name, x.rank - 2
    if call.name.endswith("_aa") or not (is_nearest or x.is_float):
        raise NeedsFixedSize(symbols_in(*x.shape[2:], *call.shape[2:]))
    aligned, *factors = (False, *options[1:]) if is_nearest else options[1:]
    factors = (factors[0] or [None] * rank) if overload_of(call.op) == "vec" else factors
    real = F64 if x.dtype == F64 and not is_nearest else F32
    for axis, factor in zip(range(2, x.rank), factors, strict=True):
        extent, size = x.shape[axis], call.shape[axis]
        at, before, after = (
            x.builder.value(n, real) for n in (x.builder.arange(size), extent, size)
        )
        scale = (1 / x.builder.value(factor, F64)).cast(real) if factor else before / after
        if aligned:
            source = at * ((before - 1) / (after - 1).maximum(1))
        elif "exact" in call.name or not is_nearest:
            source = (at + 0.5) * scale - (0 if is_nearest else 0.5)
        else:
            source = (at * 0.5).where(after.eq(2 * before), at * scale)
        is_cubic = "cubic" in call.name
        source = source if is_cubic else at.where(after.eq(before), source.maximum(0))
        whole = source.apply(itc.FloorOp).minimum(before - 1)
        if is_nearest:
            x = nearest(x, axis, whole)
        else:
            weights = tap_weights((source - whole).minimum(1), _CUBIC if is_cubic else None)
            x = interpolated(x, axis, whole, weights)
    return x
