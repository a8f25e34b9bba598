"""Views, joins, splits and padding."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np
import torch

from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.types import BOOL, I64, Array
from itc_mlir.importers.graph.control import conformed, counted, require_margin
from itc_mlir.importers.graph.movement import extended, flipped, padded, tiled, triangular
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Operand, Value, concat
from itc_mlir.importers.torch.converters.registry import Call, converts
from itc_mlir.support.sizes import Dim, NeedsFixedSize, depends_on_data, greatest


@converts("view reshape _unsafe_view view_copy view_as reshape_as flatten.using_ints")
@converts("unflatten.int unsqueeze")
@converts("prims::squeeze prims::split_dim prims::collapse_view prims::reshape")
def reshape(call: Call, x: Value, *_shape: Any) -> Value:
    if depends_on_data(x.size, size := prod(call.shape)) and x.size != size:
        x = conformed(x.flatten(), (size,))
    return x.reshape(call.shape)


@converts("squeeze squeeze.dim squeeze.dims")
def squeeze(call: Call, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    listed = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    for extent in filter(depends_on_data, (x.with_rank(1).shape[dim] for dim in listed)):
        failure = "squeeze would remove an axis whose size depends on the data: name another axis"
        require_margin(x.builder, greatest(extent - 2, -extent), failure)
    return x.reshape(call.shape)


@converts("expand expand_as broadcast_to")
def expand(call: Call, x: Value, _shape: Any, *, implicit: bool = False) -> Value:
    return x.broadcast(call.shape)


@converts("prims::broadcast_in_dim")
def broadcast_in_dim(call: Call, x: Value, shape: Sequence[int], axes: Sequence[int]) -> Value:
    extents = dict(zip(axes, x.shape, strict=True))
    return x.reshape(extents.get(axis, 1) for axis in range(len(shape))).broadcast(shape)


@converts("repeat")
def repeat(call: Call, x: Value, repeats: Sequence[int]) -> Value:
    return tiled(x, repeats).reshape(call.shape)


@converts("permute prims::transpose")
def permute(call: Call, x: Value, order: Sequence[int]) -> Value:
    return x.transpose(order)


@converts("transpose.int t")
def transpose(call: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.transpose(swapped.get(axis, axis) for axis in range(x.rank))


@converts("slice.Tensor")
def slice_(call: Call, x: Value, dim: int, start: Any, end: Any, step: int) -> Value:
    if isinstance(start, Value) or isinstance(end, Value):
        return _slice_at_run_time(x, dim, start, end, step)
    if depends_on_data(x.shape[dim], start or 0, end or 0):
        with suppress(NeedsFixedSize):
            return x.slice(dim, start, end, step)
        return _slice_at_run_time(x, dim, start, end, step)
    if call.symbols:  # PyTorch has worked out the count, with no more conditions than it needs.
        return x.narrow(dim, x.clipped(dim, start or 0), call.shape[dim], step)
    return x.slice(dim, start, end, step)


def _slice_at_run_time(x: Value, dim: int, start: Any, end: Any, step: int) -> Value:
    extent = x.shape[dim]
    first, last = (
        _from_the_start(x, dim, position).maximum(0).minimum(extent)
        for position in (0 if start is None else start, extent if end is None else end)
    )
    count = counted((last - first + (step - 1)).maximum(0) / step, (extent + step - 1) // step)
    if start is None or start == 0:
        return x.narrow(dim, 0, count, step)
    return x.gather(x.builder.arange(count) * step + first, dim)


def _from_the_start(x: Value, dim: int, position: Operand) -> Value:
    position = x.builder.value(position, I64)
    return position.where(position >= 0, position + x.shape[dim])


@converts("narrow narrow.Tensor")
def narrow(call: Call, x: Value, dim: int, start: Any, length: Dim) -> Value:
    if isinstance(start, Value) or depends_on_data(start):
        first = _from_the_start(x, dim, start).reshape(())
        return x.gather(x.builder.arange(length) + first, dim)
    return x.narrow(dim, start if x.builder.symbols.assume(start) else start + x.shape[dim], length)


@converts("select.int")
def select(call: Call, x: Value, dim: int, index: Any) -> Value:
    return narrow(call, x, dim, index, 1).reshape(call.shape)


@converts("split.Tensor split_with_sizes chunk unsafe_split.Tensor unsafe_split_with_sizes")
def split(call: Call, x: Value, _sizes: Any, dim: int) -> list[Value]:
    bounds = accumulate((shape[dim] for shape in call.shapes), initial=0)
    return [x.narrow(dim, start, stop - start) for start, stop in pairwise(bounds)]


@converts("unbind.int")
def unbind(call: Call, x: Value, dim: int) -> list[Value]:
    return [select(call, x, dim, index) for index in range(x.shape[dim])]


@converts("cat concat prims::cat")
def cat(call: Call, parts: Sequence[Value], dim: int) -> Value:
    # PyTorch lets an empty vector join tensors of any rank.
    return concat([call.promote(part) for part in parts if part.rank == len(call.shape)], dim)


@converts("stack")
def stack(call: Call, parts: Sequence[Value], dim: int) -> Value:
    layer = with_extent(call.shape, dim % len(call.shape), 1)
    return cat(call, [part.reshape(layer) for part in parts], dim)


@converts("slice_scatter")
def slice_scatter(
    call: Call, x: Value, source: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    source, extent = call.promote(source), x.shape[dim]
    first, count = x.clipped(dim, start or 0), source.shape[dim]
    if count == 0:
        return x
    if step == 1:
        return concat([x.slice(dim, 0, first), source, x.slice(dim, first + count, None)], dim)
    written = range(extent)[start:end:step]
    rows = np.full(extent, -1)
    rows[written] = np.arange(len(written))
    is_written = x.builder.constant(rows >= 0).along(x.axis(dim), x.rank)
    return source.gather(rows.clip(0), dim).where(is_written, x)


@converts("select_scatter")
def select_scatter(call: Call, x: Value, source: Value, dim: int, index: int) -> Value:
    layer = source.reshape(with_extent(x.shape, x.axis(dim), 1))
    return slice_scatter(call, x, layer, dim, index, index + 1 or None, 1)


@converts("flip prims::rev")
def flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return flipped(x, dims)


@converts("roll")
def roll(call: Call, x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    rolled = x if dims and x.rank else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True) if x.size else ():
        extent, assume = rolled.shape[dim], x.builder.symbols.assume
        is_short = assume(extent - 1 - greatest(shift, -shift))
        cut = (-shift if assume(-shift) else extent - shift) if is_short else -shift % extent
        rolled = concat([rolled.slice(dim, cut, None), rolled.slice(dim, 0, cut)], dim)
    return rolled.reshape(call.shape)


@converts("tril triu")
def triangle(call: Call, x: Value, diagonal: int) -> Value:
    return triangular(x, diagonal, upper=call.name == "triu")


@converts("unfold")
def unfold(call: Call, x: Value, dim: int, size: int, step: int) -> Value:
    vector, axis = x.with_rank(1), x.axis(dim)
    starts = x.builder.arange((vector.shape[axis] - size) // step + 1) * step
    windows = vector.gather(starts.along(0, 2) + x.builder.arange(size), axis)
    return windows.move_axis(axis + 1, -1).reshape(call.shape)


def _addresses(shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    grids = np.indices(shape, sparse=True)
    return np.asarray(sum((g * stride for g, stride in zip(grids, strides, strict=True)), offset))


def _viewed_elements(fake: Any, shape: Sequence[int], strides: Sequence[int], offset: Any) -> Array:
    """Which elements of a tensor, counted in row-major order, a view of its memory shows."""
    own = _addresses(fake.shape, fake.stride(), fake.storage_offset()).reshape(-1)
    wanted = _addresses(shape, strides, fake.storage_offset() if offset is None else offset)
    element_at = np.full(max(own.max(initial=0), wanted.max(initial=0)) + 1, -1)
    element_at[own] = np.arange(own.size)
    refuse_if((element_at[wanted] < 0).any(), "it views memory that lies outside the tensor")
    return element_at[wanted]


@converts("as_strided as_strided_copy prims::as_strided")
def as_strided(call: Call, x: Value, *view: Any) -> Value:
    call.require_fixed_sizes()
    return x.flatten().gather(_viewed_elements(call.fake_args[0], *view), 0)


@converts("as_strided_scatter")
def as_strided_scatter(call: Call, x: Value, source: Value, *view: Any) -> Value:
    call.require_fixed_sizes()
    return _overwrite(x, _viewed_elements(call.fake_args[0], *view), source)


def _diagonal_elements(x: Value, *diagonal: int) -> Array:
    return torch.arange(x.size).reshape(x.shape).diagonal(*diagonal).numpy()


@converts("diagonal diagonal_copy")
def diagonal(call: Call, x: Value, *diagonal: int) -> Value:
    return x.flatten().gather(_diagonal_elements(x, *diagonal), 0)


@converts("diagonal_scatter")
def diagonal_scatter(call: Call, x: Value, source: Value, *diagonal: int) -> Value:
    return _overwrite(x, _diagonal_elements(x, *diagonal), source)


def _overwrite(x: Value, elements: Array, source: Value) -> Value:
    refuse_if(np.unique(elements).size < elements.size, "it writes to an element twice")
    chosen = np.arange(x.size)
    chosen[elements.reshape(-1)] = x.size + np.arange(source.size)
    return concat([x.flatten(), x.like(source).flatten()], 0).gather(chosen.reshape(x.shape), 0)


@converts("constant_pad_nd")
def constant_pad(call: Call, x: Value, widths: Sequence[int], fill: float | None) -> Value:
    before, after = ((0,) * (x.rank - len(widths) // 2) + tuple(widths[i::2][::-1]) for i in (0, 1))
    return padded(x, before, after, bool(fill) if x.dtype == BOOL else fill or 0)


@converts("pad")
def pad(call: Call, x: Value, widths: Sequence[int], mode: str, fill: float | None) -> Value:
    if mode == "constant":
        return constant_pad(call, x, widths, fill)
    for axis, before, after in zip(
        range(-1, -x.rank - 1, -1), widths[::2], widths[1::2], strict=False
    ):
        if before or after:
            x = extended(x, axis, before, after, mode)
    return x


@converts("reflection_pad1d reflection_pad2d reflection_pad3d")
@converts("replication_pad1d replication_pad2d replication_pad3d")
def edge_pad(call: Call, x: Value, widths: Sequence[int]) -> Value:
    return pad(call, x, widths, "reflect" if "reflection" in call.name else "replicate", None)
