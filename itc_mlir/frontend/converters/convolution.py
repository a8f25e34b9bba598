"""Convolution, and transposed convolution as an ordinary one."""

from collections.abc import Sequence
from math import prod
from operator import mul

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc import Window
from itc_mlir.dialects.types import Array, Shape
from itc_mlir.frontend.converters.registry import Call, converts, per_axis, refuse_if
from itc_mlir.frontend.values import Value
from itc_mlir.sizes import highest

Ints = Sequence[int]


@converts("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def conv(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Value:
    window = _window(weight, stride, padding, dilation)
    convolved = x.with_rank(weight.rank).apply(
        itc.ConvOp,
        weight,
        bias,
        stride=window.stride,
        padding=window.pad_before + window.pad_after,
        dilation=window.dilation,
        groups=groups,
    )
    return convolved if x.rank == weight.rank else convolved.reshape(convolved.shape[1:])


@converts("convolution")
def convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    _output_padding: Ints,
    groups: int,
) -> Value:
    if not transposed:
        return conv(call, x, weight, bias, stride, padding, dilation, groups)
    window = _window(weight, stride, padding, dilation)
    return _transposed(x, weight, bias, window, groups, call.shape[2:])


def _window(weight: Value, stride: Ints, padding: Ints | str, dilation: Ints) -> Window:
    size = weight.shape[2:]
    strides, dilations = per_axis(stride, len(size)), per_axis(dilation, len(size))
    if isinstance(padding, str):
        refuse_if(padding not in ("same", "valid"), f"padding={padding!r} is unknown")
        totals = [(k - 1) * d * (padding == "same") for k, d in zip(size, dilations, strict=True)]
        before, after = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    else:
        before = after = per_axis(padding, len(size))
    return Window(size, strides, dilations, before, after)


def _transposed(
    x: Value, weight: Value, bias: Value | None, window: Window, groups: int, space: Shape
) -> Value:
    """Output position `q * stride + phase` is position `q` of an ordinary convolution per phase.

    The phases are computed as extra channels and then interleaved, so that no product with an
    inserted zero is spent on the input.
    """
    rank, phases, outputs = len(space), prod(window.stride), weight.shape[1]
    filters = _filters_by_phase(weight, window, groups)
    if bias is not None:
        bias = bias.reshape([groups, 1, outputs]).broadcast([groups, phases, outputs]).flatten()
    axes = zip(window.pad_before, space, window.stride, x.shape[2:], strict=True)
    after = (int(max(highest(-(-(a + n) // step) - extent), 0)) for a, n, step, extent in axes)
    padding = (*(taps - 1 for taps in filters.shape[2:]), *after)
    y = x.apply(itc.ConvOp, filters, bias, padding=padding, groups=groups)

    batch, coarse = y.shape[0], y.shape[2:]
    if phases > 1:
        y = y.reshape([batch, groups, *window.stride, outputs, *coarse])
        interleaved = (2 + axis + n for axis in range(rank) for n in (rank + 1, 0))
        y = y.transpose([0, 1, 2 + rank, *interleaved])
        y = y.reshape([batch, groups * outputs, *map(mul, coarse, window.stride)])
    for axis, (start, count) in enumerate(zip(window.pad_before, space, strict=True)):
        y = y.narrow(2 + axis, start, count)
    return y


def _filters_by_phase(weight: Value, window: Window, groups: int) -> Value:
    """`[in, out / groups, *size]` as `[groups * phases * out / groups, in / groups, *taps]`."""
    rank, (inputs, outputs) = len(window.size), weight.shape[:2]
    for axis in reversed(range(rank)):
        taps = _taps_by_phase(window.size[axis], window.stride[axis], window.dilation[axis])
        weight = weight.pad(2 + axis, 0, 1).gather(taps, 2 + axis)
    split = weight.reshape([groups, inputs // groups, outputs, *weight.shape[2:]])
    phase_axes, tap_axes = range(3, split.rank, 2), range(4, split.rank, 2)
    ordered = split.transpose([0, *phase_axes, 2, 1, *tap_axes])
    return ordered.reshape([groups * outputs * prod(window.stride), *ordered.shape[-rank - 1 :]])


def _taps_by_phase(size: int, stride: int, dilation: int) -> Array:
    """`[phase, tap]` to a position in the filter, or to `size` where the tap is zero."""
    count = (size - 1) * dilation // stride + 1
    offsets = np.arange(stride)[:, None] + stride * np.arange(count)[::-1]
    return np.where(offsets % dilation == 0, np.minimum(offsets // dilation, size), size)
