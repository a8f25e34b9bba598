"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import inf, prod
from operator import add, mul, sub

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.itc.window import Window
from itc_mlir.dialects.types import Shape, integer_range
from itc_mlir.importers.graph import maths
from itc_mlir.importers.graph.convolution import transposed_conv
from itc_mlir.importers.graph.indexing import coordinates, scatter_rows
from itc_mlir.importers.graph.movement import padded
from itc_mlir.importers.graph.pooling import average_pool, positions_in_windows
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Operand, Value
from itc_mlir.importers.onnx.registry import Node, converts
from itc_mlir.importers.onnx.shapes import ints, with_shape
from itc_mlir.support.sizes import NeedsFixedSize, greatest, is_fixed, symbols_in

_Ints = Sequence[int]


def _window(
    size: _Ints, strides: _Ints, dilations: _Ints, pads: _Ints, ceil_mode: int = 0
) -> Window:
    ones, rank = (1,) * len(size), len(size)
    before, after = (pads[:rank], pads[rank:]) if pads else [(0,) * rank] * 2
    lists = size, strides or ones, dilations or ones, before, after
    refuse_if({*map(len, lists)} != {rank}, f"its attributes are not all for {rank} axes")
    return Window(*map(tuple, lists), ceil_mode=bool(ceil_mode))


def _shared_out(window: Window, totals: _Ints, auto_pad: str) -> Window:
    smaller = tuple(total // 2 for total in totals)
    larger = tuple(map(sub, totals, smaller))
    before, after = (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)
    return replace(window, pad_before=before, pad_after=after, ceil_mode=False)


def _auto_padded(window: Window, space: Shape, auto_pad: str) -> Window:
    refuse_if(
        auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"{auto_pad=} is unknown"
    )
    if auto_pad == "NOTSET":
        return window
    axes = zip(space, window.span, window.stride, strict=True)
    totals = [
        greatest(span - 1 - (n - 1) % step, 0) * (auto_pad != "VALID") for n, span, step in axes
    ]
    return _shared_out(window, totals, auto_pad)


def _with_fixed_padding(x: Value, window: Window, fill: Operand) -> tuple[Value, Window]:
    """Padding that depends on a size becomes an op of its own."""
    if is_fixed(*window.pad_before, *window.pad_after):
        return x, window
    x = x.apply(itc.PadOp, x.like(fill), (0, 0, *window.pad_before), (0, 0, *window.pad_after))
    return x, _window(window.size, window.stride, window.dilation, ())


def conv_window(
    x: Value,
    weight: Value,
    auto_pad: str = "NOTSET",
    strides: _Ints = (),
    dilations: _Ints = (),
    pads: _Ints = (),
) -> Window:
    return _auto_padded(_window(weight.shape[2:], strides, dilations, pads), x.shape[2:], auto_pad)


def convolved(x: Value, weight: Value, bias: Value | None, window: Window, groups: int) -> Value:
    x = with_shape(x, with_extent(x.shape, 1, weight.shape[1] * groups))
    x, window = _with_fixed_padding(x, window, 0)
    padding = window.pad_before + window.pad_after
    options = {"stride": window.stride, "padding": padding, "dilation": window.dilation}
    return x.apply(itc.ConvOp, weight, bias, groups=groups, **options)


@converts("Conv")
def conv(
    node: Node,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int,
    auto_pad: str,
    strides: _Ints = (),
    dilations: _Ints = (),
    pads: _Ints = (),
    _kernel_shape: _Ints = (),
) -> Value:
    return convolved(
        x, weight, bias, conv_window(x, weight, auto_pad, strides, dilations, pads), group
    )


@converts("ConvTranspose")
def conv_transpose(
    node: Node,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int,
    auto_pad: str,
    strides: _Ints = (),
    dilations: _Ints = (),
    pads: _Ints = (),
    output_padding: _Ints = (),
    output_shape: _Ints = (),
    _kernel_shape: _Ints = (),
) -> Value:
    window, space = _window(weight.shape[2:], strides, dilations, pads), x.shape[2:]
    axes = zip(space, window.stride, window.span, output_padding or [0] * len(space), strict=True)
    whole = [(n - 1) * step + span + extra for n, step, span, extra in axes]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(space) :] or [*map(mul, space, window.stride)]
        window = _shared_out(window, [greatest(n, 0) for n in map(sub, whole, wanted)], auto_pad)
    else:
        wanted = [*map(sub, whole, map(add, window.pad_before, window.pad_after))]
    x = with_shape(x, with_extent(x.shape, 1, weight.shape[0]))
    return transposed_conv(x, weight, bias, window, group, tuple(wanted))


@converts("MaxPool AveragePool LpPool")
def pool(
    node: Node,
    x: Value,
    *,
    kernel_shape: _Ints,
    auto_pad: str = "NOTSET",
    strides: _Ints = (),
    dilations: _Ints = (),
    pads: _Ints = (),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
    p: int = 2,
) -> list[Value]:
    window = _window(kernel_shape, strides, dilations, pads, ceil_mode)
    window = _auto_padded(window, x.shape[2:], auto_pad)
    if not is_fixed(*window.pad_before, *window.pad_after) and (
        node.wants(1) or node.op == "AveragePool"
    ):
        raise NeedsFixedSize(symbols_in(*window.pad_before, *window.pad_after))
    if node.op == "AveragePool":
        # The standard's own tests and ONNX Runtime count the overhang differently.
        is_open = window.ceil_mode and count_include_pad and max(window.dilation) > 1
        refuse_if(is_open, "it has ceil_mode, count_include_pad and dilations together")
        return [average_pool(x, window, bool(count_include_pad))]
    if node.op == "LpPool":
        powers, window = _with_fixed_padding(maths.power(abs(x), p), window, 0)
        return [maths.power(average_pool(powers, window, True, 1), 1 / p)]
    x, window = _with_fixed_padding(x, window, -inf if x.is_float else integer_range(x.dtype)[0])
    y = x.apply(itc.MaxPoolOp, window)
    if not node.wants(1):
        return [y]
    at = positions_in_windows(x, window, y.shape)
    if storage_order:
        space = x.shape[2:]
        places = coordinates(at, x.like(0).broadcast(space))
        at = reduce(add, (place * prod(space[:axis]) for axis, place in enumerate(places)))
    planes = node.builder.arange(prod(x.shape[:2])).reshape([*x.shape[:2], *[1] * (x.rank - 2)])
    return [y, at + planes * prod(x.shape[2:])]


@converts("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(node: Node, x: Value, *, p: int = 2) -> Value:
    if node.op == "GlobalLpPool":
        return maths.power(maths.power(abs(x), p).reduce("sum", range(2, x.rank)), 1 / p)
    return x.reduce("max" if "Max" in node.op else "mean", range(2, x.rank))


@converts("Col2Im")
def columns_to_image(
    node: Node,
    x: Value,
    image: Value,
    block: Value,
    *,
    strides: _Ints = (),
    dilations: _Ints = (),
    pads: _Ints = (),
) -> Value:
    space, window = ints(image, "shape"), _window(ints(block, "block"), strides, dilations, pads)
    whole = [*map(sum, zip(window.pad_before, space, window.pad_after, strict=True))]
    rank, planes = len(space), (x.shape[0], x.shape[1] // prod(window.size))
    grid, places = (*window.size, *window.output_size(tuple(space))), node.builder.constant(0)
    for axis, extent in enumerate(whole):
        taps, starts = (
            node.builder.arange(grid[n]).along(n, 2 * rank) for n in (axis, rank + axis)
        )
        places = places * extent + taps * window.dilation[axis] + starts * window.stride[axis]
    x = with_shape(x, (*x.shape[:2], prod(grid[rank:])))
    updates = x.reshape([prod(planes), prod(grid)]).transpose([1, 0])
    sums = scatter_rows(x.like(0).broadcast([prod(whole), prod(planes)]), places, updates, "sum")
    before, after = ([0, 0, *(-n for n in side)] for side in (window.pad_before, window.pad_after))
    return padded(sums.transpose([1, 0]).reshape([*planes, *whole]), before, after, 0)
