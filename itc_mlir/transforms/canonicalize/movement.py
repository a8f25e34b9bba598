"""Rules for ops that rearrange elements."""

import numpy as np
from xdsl.ir import SSAValue

from itc_mlir.dialects.itc import (
    BroadcastOp,
    CastOp,
    ConcatOp,
    DequantizeOp,
    GatherOp,
    PadOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    constant_value,
)
from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.types import shape_of
from itc_mlir.transforms.driver import Rule
from itc_mlir.transforms.values import made_by, reshaped, with_rank


def drop_identity(op: ReshapeOp | BroadcastOp | SliceOp | PadOp | CastOp) -> SSAValue | None:
    return op.input if op.input.type == op.result.type else None


def merge_reshapes(op: ReshapeOp) -> SSAValue | None:
    inner = made_by(op.input, ReshapeOp)
    return reshaped(inner.input, shape_of(op.result)) if inner else None


def merge_transposes(op: TransposeOp) -> SSAValue | None:
    if (inner := made_by(op.input, TransposeOp)) is None:
        return None
    first = inner.permutation.get_values()
    return TransposeOp(inner.input, [first[axis] for axis in op.permutation.get_values()]).result


def transpose_to_reshape(op: TransposeOp) -> SSAValue | None:
    """Moving only axes of extent 1 leaves the elements in order."""
    shape = shape_of(op.input)
    moved = [axis for axis in op.permutation.get_values() if shape[axis] != 1]
    return reshaped(op.input, shape_of(op.result)) if moved == sorted(moved) else None


def transpose_before_dequantize(op: TransposeOp) -> SSAValue | None:
    """A layer runs in integers only if its weight comes straight from a dequantize."""
    weight, order = made_by(op.input, DequantizeOp), op.permutation.get_values()
    if weight is None or constant_value(weight.input) is None:
        return None
    integers, scale, zero_point = (
        TransposeOp(reshaped(x, with_rank(shape_of(x), len(order))), order).result
        if shape_of(x)
        else x
        for x in weight.operands
    )
    group = None if weight.group is None else weight.group.value.data
    axis = None if weight.axis is None else order.index(weight.axis.value.data)
    return DequantizeOp(integers, scale, zero_point, group, axis).result


def merge_slices(op: SliceOp) -> SSAValue | None:
    inner = made_by(op.input, SliceOp)
    if inner is None or 0 in shape_of(op.result):
        return None
    axes = zip(inner.start.get_values(), inner.steps, op.start.get_values(), op.steps, strict=True)
    merged = [(first + offset * step, step * stride) for first, step, offset, stride in axes]
    start, step = tuple(pair[0] for pair in merged), tuple(pair[1] for pair in merged)
    return SliceOp(inner.input, start, shape_of(op.result), step).result


def drop_empty_parts(op: ConcatOp) -> SSAValue | None:
    axis = op.axis.value.data
    parts = [part for part in op.inputs if shape_of(part)[axis]] or [op.inputs[0]]
    if len(parts) == 1:
        return parts[0]
    return ConcatOp(parts, axis).result if len(parts) < len(op.inputs) else None


def gather_to_slice(op: GatherOp) -> SSAValue | None:
    """Constant indices that rise evenly select a slice."""
    indices = constant_value(op.indices)
    if indices is None or not indices.size:
        return None
    indices, shape, axis = indices.reshape(-1), shape_of(op.input), op.axis.value.data
    steps = np.diff(indices) if indices.size > 1 else np.ones(1, int)
    if steps[0] <= 0 or (steps != steps[0]).any():
        return None
    if indices.min() < 0 or indices.max() >= shape[axis]:
        return None
    start = with_extent((0,) * len(shape), axis, int(indices[0]))
    step = with_extent((1,) * len(shape), axis, int(steps[0]))
    sliced = SliceOp(op.input, start, with_extent(shape, axis, indices.size), step)
    return reshaped(sliced.result, shape_of(op.result))


RULES: list[Rule] = [
    drop_identity,
    merge_reshapes,
    merge_transposes,
    transpose_before_dequantize,
    transpose_to_reshape,
    merge_slices,
    drop_empty_parts,
    gather_to_slice,
]
