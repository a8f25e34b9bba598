"""Constants, shapes, and ops that rearrange elements."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil, prod
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.types import F32, F64, I64, Array
from itc_mlir.importers.graph.control import counted, require
from itc_mlir.importers.graph.indexing import checked
from itc_mlir.importers.graph.movement import extended, flipped, padded, tiled, triangular
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Operand, Value, concat
from itc_mlir.importers.onnx.registry import Node, converts, dtype_for, supported, widened
from itc_mlir.importers.onnx.shapes import (
    Ints,
    as_tensor,
    axes_within,
    axis_within,
    broadcast_together,
    extents,
    floats,
    ints,
    known_sizes,
    with_shape,
)
from itc_mlir.support.limits import MOST_ELEMENTS
from itc_mlir.support.sizes import Dim, depends_on_data, greatest, is_fixed, least, may_be_empty
from itc_mlir.transforms.values import either_order, made_by, uniform_value

_PAD_MODES = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}
_LONGEST_STORED_RANGE = 1 << 16


@converts("Constant")
def constant(
    node: Node,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    if value is not None:
        return node.builder.constant(value, supported(value.dtype))
    (given,) = (x for x in (value_float, value_floats, value_int, value_ints) if x is not None)
    return node.builder.constant(given, F32 if (value_int, value_ints) == (None, None) else I64)


@converts("ConstantOfShape")
def constant_of_shape(node: Node, shape: Value, *, value: Array | None = None) -> Value:
    fill = np.zeros((), F32) if value is None else value.reshape(())
    return widened(constant(node, value=fill)).broadcast(extents(shape))


@converts("EyeLike")
def eye_like(node: Node, x: Value, *, k: int, dtype: int | None = None) -> Value:
    return (x.positions(1) - x.positions(0)).eq(k).cast(dtype_for(dtype) if dtype else x.dtype)


@converts("Range")
def range_(node: Node, start: Value, limit: Value, delta: Value) -> Value:
    if all(map(node.builder.is_constant, (start, limit, delta))):
        first, end, step = (floats(x, "bounds")[0] for x in (start, limit, delta))
        span = ceil((end - first) / step) if start.is_float else -int((first - end) // step)
        count = max(span, 0)
    else:
        steps = (limit.cast(F64) - start) / delta
        (count,) = extents(steps.apply(itc.CeilOp).maximum(0))
    is_long = is_fixed(count) and count > _LONGEST_STORED_RANGE
    steps = node.builder.add(itc.ArangeOp, (count,)) if is_long else node.builder.arange(count)
    return start.like(steps) * delta.reshape(()) + start.reshape(())


@converts("Shape")
def shape_(node: Node, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return as_tensor(node.builder, x.shape[start:end])


@converts("Size")
def size(node: Node, x: Value) -> Value:
    return node.builder.value(x.size, I64)


@converts("Reshape")
def reshape(node: Node, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = known_sizes(shape)
    sizes = [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(sizes)]
    if unknown := [axis for axis, n in enumerate(sizes) if n is None]:
        # The run has to tell what a 0 or a -1 among them stands for.
        own = as_tensor(node.builder, [*x.shape, *[0] * len(sizes)][: len(sizes)])
        asked = shape if allowzero else shape.where(shape.ne(0), own)
        rest = asked.like(x.size) / abs(asked.reduce("prod", [0])).maximum(1)
        for axis in unknown:
            (sizes[axis],) = extents(asked.where(asked.ne(-1), rest).narrow(0, axis, 1))
    if -1 in sizes:
        sizes[sizes.index(-1)] = _quotient(x, -prod(sizes))
    if x.size != prod(sizes):
        x = with_shape(x.flatten(), (prod(sizes),))
    return x.reshape(sizes)


def _quotient(x: Value, divisor: Dim) -> Dim:
    """A divisor from the data may be 0, and then so is the size."""
    quotient = x.size // divisor
    return (
        quotient
        if quotient * divisor == x.size or not may_be_empty(divisor)
        else x.size // greatest(divisor, 1)
    )


@converts("Flatten")
def flatten(node: Node, x: Value, *, axis: int) -> Value:
    cut = axis if axis == x.rank else axis_within(x.rank, axis)
    return x.reshape([prod(x.shape[:cut]), prod(x.shape[cut:])])


@converts("Squeeze")
def squeeze(node: Node, x: Value, axes: Ints | None = None) -> Value:
    if axes is None:
        is_long = node.builder.symbols.assume
        axes = [axis for axis, n in enumerate(x.shape) if n != 0 and not is_long(n - 2)]
    dropped = axes_within(x.rank, axes)
    x = with_shape(x, tuple(1 if axis in dropped else n for axis, n in enumerate(x.shape)))
    return x.reshape(n for axis, n in enumerate(x.shape) if axis not in dropped)


@converts("Unsqueeze")
def unsqueeze(node: Node, x: Value, axes: Ints) -> Value:
    shape = [*x.shape]
    for axis in sorted(axes_within(x.rank + len(ints(axes, "axes")), axes)):
        shape.insert(axis, 1)
    return x.reshape(shape)


@converts("Transpose")
def transpose(node: Node, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    order = [*reversed(range(x.rank))] if perm is None else axes_within(x.rank, perm)
    refuse_if(sorted(order) != [*range(x.rank)], f"{perm} is no order of {x.rank} axes")
    return x.transpose(order)


@converts("Expand")
def expand(node: Node, x: Value, shape: Value) -> Value:
    sizes = extents(shape)
    for axis in range(-min(x.rank, len(sizes)), 0):
        if x.shape[axis] not in (1, sizes[axis]) and depends_on_data(sizes[axis]):
            size, sizes[axis] = node.builder.value(sizes[axis], I64), 1
            require(
                size.eq(1) | size.eq(x.shape[axis]), "a tensor does not fit the shape to expand to"
            )
    x, other = broadcast_together(x, x.like(0).broadcast(sizes))
    pairs = zip(x.with_rank(other.rank).shape, other.with_rank(x.rank).shape, strict=True)
    return x.broadcast(b if a == 1 else a for a, b in pairs)


@converts("Tile")
def tile(node: Node, x: Value, repeats: Value) -> Value:
    return tiled(x, extents(repeats))


@converts("Concat")
def concatenate(node: Node, *parts: Value, axis: int) -> Value:
    shape, axis = parts[0].shape, axis_within(parts[0].rank, axis)
    return concat([with_shape(x, with_extent(shape, axis, x.shape[axis])) for x in parts], axis)


@converts("Split")
def split_(
    node: Node, x: Value, split: Ints | None = None, *, axis: int, _num_outputs: int = 0
) -> list[Value]:
    extent, count = x.shape[axis := axis_within(x.rank, axis)], len(node.outputs)
    each = -(-extent // count)
    sizes = (
        extents(split, extent) if split else [*[each] * (count - 1), extent - each * (count - 1)]
    )
    x = with_shape(x, with_extent(x.shape, axis, sum(sizes)))
    return [x.narrow(axis, at, n) for at, n in zip(accumulate([0, *sizes]), sizes, strict=False)]


@converts("Slice")
def slice_(
    node: Node,
    x: Value,
    starts: Ints,
    ends: Ints,
    axes: Ints | None = None,
    steps: Ints | None = None,
) -> Value:
    firsts, lasts = (
        known_sizes(n) if isinstance(n, Value) else ints(n, "") for n in (starts, ends)
    )
    chosen = range(len(firsts)) if axes is None else axes_within(x.rank, axes)
    strides = [1] * len(firsts) if steps is None else ints(steps, "steps")
    for n, (axis, start, end, step) in enumerate(zip(chosen, firsts, lasts, strides, strict=True)):
        refuse_if(not step, "its step is 0")
        is_known = start is not None and end is not None
        if is_known and _has_known_signs(x, start, end):
            if step < 0:
                # A backward slice whose start is before the axis begins at element 0.
                first = -greatest(x.shape[axis], 1)
                is_open = is_fixed(start) and start <= -MOST_ELEMENTS
                start = first if is_open else greatest(start, first)
                x, start, end = flipped(x, [axis]), -1 - start, -1 - end
            x = x.slice(axis, start, end, abs(step))
        elif not is_known and step == 1 and len(firsts) == 1 and _is_one_more(ends, starts):
            at = starts.flatten()  # pyright: ignore[reportAttributeAccessIssue]
            require(at.ne(-1), "a slice of one element is empty, since it runs from -1 to 0")
            x = x.gather(checked(at, x.shape[axis], wrap=True), axis)
        else:
            bounds = (
                node.builder.value(size if size is not None else given.narrow(0, n, 1), I64)  # pyright: ignore[reportAttributeAccessIssue]
                for size, given in ((start, starts), (end, ends))
            )
            x = _sliced_at_run_time(x, axis, *(bound.reshape(()) for bound in bounds), step=step)
    return x


def _has_known_signs(x: Value, *bounds: Dim) -> bool:
    symbols = x.builder.symbols
    return all(
        not symbols.needs_proof(n) or symbols.data.proves(n) or symbols.data.proves(-n - 1)
        for n in bounds
    )


def _is_one_more(ends: Any, starts: Any) -> bool:
    """A loop takes one frame by its counter. The size of that slice need not come from the data."""

    def source(value: SSAValue) -> SSAValue:
        return source(op.input) if (op := made_by(value, itc.ReshapeOp)) else value

    add = made_by(source(ends.ssa), itc.AddOp)
    pairs = either_order(add) if add else []
    return any(source(a) is source(starts.ssa) and uniform_value(source(b)) == 1 for a, b in pairs)


def _sliced_at_run_time(x: Value, axis: int, *bounds: Value, step: int) -> Value:
    extent, back = x.shape[axis], int(step < 0)
    start, end = ((n + extent).where(n < 0, n).minimum(extent - back) for n in bounds)
    start, end = start.maximum(0), end.maximum(-back)
    count = ((start - end if back else end - start).maximum(0) + (abs(step) - 1)) / abs(step)
    positions = x.builder.arange(counted(count.minimum(extent), -(-extent // abs(step))))
    return x.gather(positions * step + start, axis)


@converts("Pad")
def pad(
    node: Node,
    x: Value,
    pads: Ints,
    value: Operand | None = None,
    axes: Ints | None = None,
    *,
    mode: str,
) -> Value:
    chosen = range(x.rank) if axes is None else axes_within(x.rank, axes)
    widths = known_sizes(pads) if isinstance(pads, Value) else ints(pads, "pads")
    for number in (n for n, width in enumerate(widths) if width is None):
        # A negative width crops, which can be done first.
        width, axis = pads.narrow(0, number, 1).reshape(()), chosen[number % len(chosen)]  # pyright: ignore[reportAttributeAccessIssue]
        cut = counted((-width).maximum(0), x.shape[axis])
        x = x.narrow(axis, cut if number < len(chosen) else 0, x.shape[axis] - cut)
        widths[number] = counted(width.maximum(0), None)
    before, after = [0] * x.rank, [0] * x.rank
    sides = widths[: len(chosen)], widths[len(chosen) :]
    for axis, low, high in zip(chosen, *sides, strict=True):
        before[axis], after[axis] = low, high
    if mode == "constant":
        return padded(x, before, after, x.like(value or 0).reshape(()))
    x = padded(x, [least(n, 0) for n in before], [least(n, 0) for n in after], 0)
    for axis in chosen:
        if (widths := [greatest(before[axis], 0), greatest(after[axis], 0)]) != [0, 0]:
            x = extended(x, axis, widths[0], widths[1], _PAD_MODES[mode])
    return x


@converts("Trilu")
def trilu(node: Node, x: Value, k: Value | None = None, *, upper: int) -> Value:
    return triangular(x, k.reshape(()) if k else 0, bool(upper))


@converts("DepthToSpace")
def depth_to_space(node: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, depth, height, width), n = x.shape, blocksize
    split = [n, n, depth // n**2] if mode == "DCR" else [depth // n**2, n, n]
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    blocks = x.reshape([batch, *split, height, width]).transpose(order)
    return blocks.reshape([batch, depth // n**2, height * n, width * n])


@converts("SpaceToDepth")
def space_to_depth(node: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, depth), n = x.shape[:2], blocksize
    height, width = (extent // n for extent in x.shape[2:])
    x = with_shape(x, (batch, depth, height * n, width * n))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = x.reshape([batch, depth, height, n, width, n]).transpose(order)
    return blocks.reshape([batch, depth * n * n, height, width])
