"""Reductions, running reductions, softmax and Einstein sums."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.types import BOOL, F64, integer_range
from itc_mlir.importers.graph import maths, products
from itc_mlir.importers.graph.movement import flipped
from itc_mlir.importers.graph.norms import as_rows
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.onnx.registry import Node, converts
from itc_mlir.importers.onnx.shapes import (
    Ints,
    axes_within,
    axis_within,
    broadcast_together,
)
from itc_mlir.support.sizes import Dim, may_be_empty

_Axes = Sequence[int]


def _log_sum_exp(x: Value, axes: _Axes) -> Value:
    peak = reduced("max", x, axes)
    peak = peak.where(abs(peak) < inf, 0)
    return maths.log(maths.exp(x - peak).reduce("sum", axes)) + peak


def reduced(kind: str, x: Value, axes: _Axes) -> Value:
    """The extreme of no elements is the one that any element would beat."""
    if kind in ("max", "min"):
        bounds = (
            (-inf, inf) if x.is_float else (0, 1) if x.dtype == BOOL else integer_range(x.dtype)
        )
        if any(x.shape[axis] == 0 for axis in axes):
            shape = (1 if axis in axes else n for axis, n in enumerate(x.shape))
            return x.like(bounds[kind == "min"]).broadcast(shape)
        for axis in axes:
            x = x.pad(axis, 0, int(may_be_empty(x.shape[axis])), bounds[kind == "min"])
    return x.reduce(kind, axes)


_EXACT: dict[str, Callable[[Value, _Axes], Value]] = {
    **{f"Reduce{kind.title()}": partial(reduced, kind) for kind in ("max", "min", "prod", "sum")},
    "ReduceL1": lambda x, axes: abs(x).reduce("sum", axes),
    "ReduceSumSquare": lambda x, axes: (x * x).reduce("sum", axes),
}
_IN_FLOAT: dict[str, Callable[[Value, _Axes], Value]] = {
    "ReduceL2": lambda x, axes: maths.sqrt((x * x).reduce("sum", axes)),
    "ReduceLogSum": lambda x, axes: maths.log(x.reduce("sum", axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMean": partial(reduced, "mean"),
}


@converts(" ".join([*_EXACT, *_IN_FLOAT]))
def reduction(
    node: Node, x: Value, axes: Ints = (), *, keepdims: int, noop_with_empty_axes: int = 0
) -> Value:
    chosen = sorted({*axes_within(x.rank, axes)}) or ([] if noop_with_empty_axes else range(x.rank))
    if node.op in _EXACT:
        y = _EXACT[node.op](x, chosen)
    else:
        y = _IN_FLOAT[node.op](x if x.is_float else x.cast(F64), chosen).cast(x.dtype)
    return y if keepdims else _without(y, chosen)


def _without(x: Value, axes: _Axes) -> Value:
    return x.reshape(n for axis, n in enumerate(x.shape) if axis not in axes)


@converts("ArgMax ArgMin")
def arg_extreme(
    node: Node, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Value:
    kind, axis = node.op[3:].lower(), axis_within(x.rank, axis)
    at = node.builder.add(itc.ArgReduceOp, kind, flipped(x, [axis] * select_last_index), axis)
    at = (x.shape[axis] - 1 - at if select_last_index else at).reshape(
        with_extent(x.shape, axis, 1)
    )
    return at if keepdims else _without(at, [axis])


@converts("CumSum CumProd")
def running(node: Node, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    (along,), kind = axes_within(x.rank, axis), node.op[3:].lower()
    x = flipped(x, [along] * reverse)
    if exclusive:
        x = x.pad(along, 1, 0, int(kind == "prod")).narrow(along, 0, x.shape[along])
    return flipped(x.scan(kind, along), [along] * reverse)


@converts("Softmax LogSoftmax Hardmax")
def softmax(node: Node, x: Value, *, axis: int) -> Value:
    axis = axis_within(x.rank, axis)
    rows = x if node.opset >= 13 else as_rows(x, x.rank - axis)
    if node.op == "Softmax":
        y = rows.apply(itc.SoftmaxOp, axis)
    elif node.op == "LogSoftmax":
        shifted = rows - rows.reduce("max", [axis])
        y = shifted - maths.log(maths.exp(shifted).reduce("sum", [axis]))
    else:
        first = node.builder.add(itc.ArgReduceOp, "max", rows, axis)
        y = x.like(rows.positions(axis).eq(first.reshape(with_extent(rows.shape, axis, 1))))
    return y.reshape(x.shape)


@converts("Einsum")
def einsum(node: Node, *operands: Value, equation: str) -> Value:
    """From left to right, each pair is one batched matrix product."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    texts = terms.split(",")
    spans = [x.rank - len(text.replace("...", "")) for x, text in zip(operands, texts, strict=True)]
    batch = "".join(map(chr, range(256, 256 + max(spans))))
    labels = [t.replace("...", batch[len(batch) - n :]) for t, n in zip(texts, spans, strict=True)]
    once = sorted(label for label in {*terms} if label.isalpha() and terms.count(label) == 1)
    result = result.replace("...", batch) if arrow else batch + "".join(once)
    extents = dict[str, Dim]()
    for x, own in zip(operands, labels, strict=True):
        for label, extent in zip(own, x.shape, strict=True):
            extents[label] = extent if extents.get(label, 1) == 1 else extents[label]

    def arranged(x: Value, own: str, *groups: str) -> Value:
        """With one axis for each group of labels. It sums over those in no group."""
        x = broadcast_together(x.like(0).broadcast(extents[n] for n in own), x)[1]
        x, wanted = x.broadcast(extents[n] for n in own), "".join(groups)
        for axis, label in enumerate(own):
            if (first := own.index(label)) < axis:
                x = x.where(x.positions(first).eq(x.positions(axis)), 0)
        kept = [own.index(label) for label in wanted]
        summed = [axis for axis in range(x.rank) if axis not in kept]
        x = x.reduce("sum", summed).transpose([*kept, *summed])
        return x.reshape(prod(extents[label] for label in group) for group in groups)

    x, own = operands[0], labels[0]
    for step, (other, theirs) in enumerate(zip(operands[1:], labels[1:], strict=True)):
        later, ours = result + "".join(labels[step + 2 :]), "".join(dict.fromkeys(own))
        shared = "".join(n for n in ours if n in theirs and n in later)
        summed = "".join(n for n in ours if n in theirs and n not in later)
        rows = "".join(n for n in ours if n not in theirs and n in later)
        columns = "".join(n for n in dict.fromkeys(theirs) if n not in ours and n in later)
        left = arranged(x, own, *shared, rows, summed)
        own = shared + rows + columns
        x = products.matmul(left, arranged(other, theirs, *shared, summed, columns))
        x = x.reshape(extents[label] for label in own)
    return arranged(x, own, *result)
