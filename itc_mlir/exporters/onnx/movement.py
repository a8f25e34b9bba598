"""Ops that rearrange, index, reduce and sort."""

from functools import partial

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I64, Shape, dtype_of, shape_of
from itc_mlir.exporters.onnx.builder import OnnxBuilder, Tensor, translate
from itc_mlir.support.sizes import is_fixed

_COMBINERS = {"sum": "Add", "prod": "Mul", "max": "Max", "min": "Min"}


@translate.register
def _reshape(op: itc.ReshapeOp | itc.BroadcastOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    op_type = "Reshape" if isinstance(op, itc.ReshapeOp) else "Expand"
    return b(op_type, x, b.sizes(shape_of(op.result), "shape"))


@translate.register
def _transpose(op: itc.TransposeOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    return b("Transpose", x, perm=op.permutation.get_values()) if shape_of(op.input) else x


@translate.register
def _slice(op: itc.SliceOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    columns = shape_of(op.input), shape_of(op.result), op.start.get_values(), op.steps
    rows = [
        (start, start + (count - 1) * step + 1, axis, step)
        for axis, (extent, count, start, step) in enumerate(zip(*columns, strict=True))
        if count != extent
    ]
    return b("Slice", x, *map(b.sizes, zip(*rows, strict=True))) if rows else x


@translate.register
def _arange(op: itc.ArangeOp, b: OnnxBuilder) -> Tensor:
    shape = shape_of(op.result)
    return b.arange(op.first, *shape) if shape else b("Identity", b.size(op.first))


@translate.register
def _concat(op: itc.ConcatOp, b: OnnxBuilder, *parts: Tensor) -> Tensor:
    return b("Concat", *parts, axis=op.axis.value.data)


@translate.register
def _pad(op: itc.PadOp, b: OnnxBuilder, x: Tensor, fill: Tensor) -> Tensor:
    pads = b.sizes(op.before + op.after, "pads")
    return b.widened(dtype_of(op.result), lambda x, fill: b("Pad", x, pads, fill), x, fill)


@translate.register
def _check_index(op: itc.CheckIndexOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    """ONNX has no assertion. What an index out of range does is up to the runtime."""
    if op.wrap is None:
        return x
    dtype = dtype_of(op.input)
    zero = b.constant(0, dtype)
    bound = (
        b.constant(op.extent, dtype) if is_fixed(op.extent) else b.cast(b.size(op.extent), dtype)
    )
    return b("Where", b("Less", x, zero), b("Add", x, bound), x)


@translate.register
def _gather(op: itc.GatherOp, b: OnnxBuilder, x: Tensor, indices: Tensor) -> Tensor:
    return b("Gather", x, indices, axis=op.axis.value.data)


@translate.register
def _scatter(
    op: itc.ScatterOp, b: OnnxBuilder, x: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    (count,), known = shape_of(op.indices), itc.constant_value(op.indices)
    if not count:
        return x
    rows = b("Unsqueeze", b.cast(indices, I64), b.constant([1]))
    reduction = _COMBINERS.get(op.combine.data, "none").lower()
    if reduction in ("max", "min"):
        b.require_opset(18, f"a scatter by {reduction}")
    if reduction == "none" and count != 1 and (known is None or len(np.unique(known)) < count):
        # ONNX does not say which of several writes to a row stays, so all carry the last one.
        b.require_opset(18, "a scatter whose indices may repeat")
        nothing = b("ConstantOfShape", b.sizes(shape_of(op.input)[:1]))
        order = b.arange(0, count)
        last = b("ScatterND", b.cast(nothing, I64), rows, order, reduction="max")
        updates = b("Gather", updates, b("Gather", last, indices))
    scatter = partial(b, "ScatterND", reduction=reduction)
    return b.widened(dtype_of(op.result), lambda x, new: scatter(x, rows, new), x, updates)


def reduce(b: OnnxBuilder, kind: str, x: Tensor, axes: Shape) -> Tensor:
    op_type = f"Reduce{kind.capitalize()}"
    if b.opset < 18 and kind != "sum":
        return b(op_type, x, axes=axes)
    return b(op_type, x, b.constant(axes, role="axes"))


@translate.register
def _reduce(op: itc.ReduceOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    kind, axes, dtype = op.kind.data, op.axes.get_values(), dtype_of(op.result)
    if (kind, axes, len(shape_of(op.input)), dtype) == ("mean", (2, 3), 4, F32):
        return b("GlobalAveragePool", x)
    return b.widened(dtype, lambda x: reduce(b, kind, x, axes), x)


@translate.register
def _arg_reduce(op: itc.ArgReduceOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    op_type = f"Arg{op.kind.data.capitalize()}"
    return b(op_type, b.wide(x, dtype_of(op.input)), axis=op.axis.value.data)


@translate.register
def _scan(op: itc.ScanOp, b: OnnxBuilder, x: Tensor) -> Tensor:
    axis, dtype = op.axis.value.data, dtype_of(op.result)
    if op.kind.data == "sum":
        return b.widened(dtype, lambda x: b("CumSum", x, b.constant(axis)), x)
    x, extent = b.wide(x, dtype), shape_of(op.input)[axis]

    def part(start: int, end: int) -> Tensor:
        return b("Slice", x, *map(b.constant, ([start], [end], [axis])))

    # Each round doubles how far back every element has looked.
    for distance in (2**power for power in range((extent - 1).bit_length())):
        rest = b(_COMBINERS[op.kind.data], part(0, extent - distance), part(distance, extent))
        x = b("Concat", part(0, distance), rest, axis=axis)
    return b.narrow(x, dtype)


@translate.register
def _sort(op: itc.SortOp, b: OnnxBuilder, x: Tensor) -> tuple[Tensor, Tensor]:
    dtype, count = dtype_of(op.input), b.constant(shape_of(op.input)[-1:])
    largest = int(op.descending is not None)
    values, indices = b.node("TopK", [b.wide(x, dtype), count], 2, largest=largest)
    return b.narrow(values, dtype), indices
