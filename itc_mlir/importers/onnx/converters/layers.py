"""Matrix products, attention and norms."""

from functools import reduce
from typing import Any

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL
from itc_mlir.importers.graph import maths, products
from itc_mlir.importers.graph.norms import (
    as_rows,
    mean_and_variance,
    normalized_groups,
    normalized_rows,
)
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.onnx.registry import MICROSOFT, Node, converts
from itc_mlir.importers.onnx.shapes import axis_within, broadcast_together, with_shape


def fitting(a: Value, b: Value) -> list[Value]:
    """The operands of a matrix product, with one spelling of the extents that they share."""
    a, b = broadcast_together(a, b, skipped=2)
    return [with_shape(a, (*a.shape[:-1], b.shape[-min(b.rank, 2)])), b]


@converts("MatMul")
def matmul(node: Node, a: Value, b: Value) -> Value:
    return products.matmul(*fitting(a, b))


@converts("Gemm")
def gemm(
    node: Node,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transa: int = 0,
    transb: int = 0,
) -> Value:
    refuse_if(not a.is_float and (alpha % 1 or beta % 1), "it scales integers by a fraction")
    a, b = fitting(*(x.move_axis(-1, -2) if turn else x for x, turn in ((a, transa), (b, transb))))
    return products.gemm(a, b, c, alpha, beta)


@converts("Attention")
def attention(
    node: Node,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *caches: Value | None,
    is_causal: int,
    softcap: float,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    _qk_matmul_output_mode: int = 0,
    _softmax_precision: int = 0,
) -> Any:
    is_plain = not (caches or softcap or any(node.outputs[1:]))
    if not is_plain or max(left_window_size, right_window_size) >= 0:
        return NotImplemented
    if mask and mask.shape[-1] != key.shape[-2]:
        return NotImplemented
    if is_merged := query.rank == 3:
        heads = zip((query, key, value), (q_num_heads, kv_num_heads, kv_num_heads), strict=True)
        query, key, value = (
            x.reshape([*x.shape[:2], n, x.shape[2] // n]).move_axis(2, 1) for x, n in heads
        )
    key = with_shape(key, (query.shape[0], *key.shape[1:3], query.shape[3]))
    value = with_shape(value, (*key.shape[:3], value.shape[3]))
    mask = mask and (mask if mask.dtype == BOOL else query.like(mask))
    scale = query.shape[3] ** -0.5 if scale is None else scale
    y = query.apply(
        itc.AttentionOp, key, query.like(value), mask, scale=scale, causal=bool(is_causal)
    )
    return as_rows(y.move_axis(1, 2), 2) if is_merged else y


@converts("BatchNormalization")
def batch_norm(
    node: Node,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
) -> list[Value]:
    x, running = x.with_rank(2), list[Value]()
    if training_mode:
        own = [y.flatten() for y in mean_and_variance(x, [0, *range(2, x.rank)], correction=0)]
        running = [
            old * momentum + new * (1 - momentum)
            for old, new in zip((mean, variance), own, strict=True)
        ]
        mean, variance = own
    return [
        x.apply(itc.BatchNormOp, *map(x.like, (mean, variance, scale, bias)), epsilon),
        *running,
    ]


@converts("LayerNormalization SimplifiedLayerNormalization", MICROSOFT)
@converts("LayerNormalization RMSNormalization")
def layer_norm(
    node: Node,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    _stash_type: int = 1,
) -> list[Value]:
    axes = range(axis_within(x.rank, axis), x.rank)
    norm = itc.LayerNormOp if node.op == "LayerNormalization" else itc.RmsNormOp
    y = normalized_rows(x, norm, len(axes), scale, bias, epsilon)
    if not any(node.outputs[1:]) or norm is itc.RmsNormOp:
        return [y]
    mean, variance = mean_and_variance(x, axes, correction=0)
    return [y, mean, (variance + epsilon).apply(itc.RsqrtOp)]


@converts("GroupNormalization InstanceNormalization")
def group_norm(
    node: Node,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    epsilon: float,
    num_groups: int = 0,
    _stash_type: int = 0,
) -> Value:
    return normalized_groups(x, num_groups or x.shape[1], scale, bias, epsilon)


@converts("LpNormalization")
def lp_norm(node: Node, x: Value, *, axis: int, p: int) -> Value:
    refuse_if(p not in (1, 2), "p must be 1 or 2")
    total = (abs(x) if p == 1 else x * x).reduce("sum", [axis_within(x.rank, axis)])
    return (x / (total if p == 1 else maths.sqrt(total))).where(total.ne(0), 0)


@converts("LRN")
def local_response_norm(
    node: Node, x: Value, *, size: int, alpha: float, beta: float, bias: float
) -> Value:
    squares = (x * x).pad(1, (size - 1) // 2, size // 2)
    total = reduce(Value.__add__, (squares.narrow(1, tap, x.shape[1]) for tap in range(size)))
    return x * (total * (alpha / size) + bias).pow(-beta)


@converts("Det")
def determinant(node: Node, x: Value) -> Value:
    """By Gaussian elimination, with the largest entry of each column as its pivot."""
    *batch, size, _ = x.shape
    result = x.like(1).broadcast([*batch, 1, 1])
    for rest in range(size, 0, -1):
        best = node.builder.add(itc.ArgReduceOp, "max", abs(x.narrow(-1, 0, 1)), x.rank - 2)
        best = best.reshape([*batch, 1, 1])
        is_best = x.positions(-2).eq(best)
        row = x.where(is_best, 0).reduce("sum", [-2])
        pivot, others = row.narrow(-1, 0, 1), x.narrow(-2, 0, 1).where(is_best, x)
        result = result * pivot.where(best.eq(0), -pivot)
        x = others - others.narrow(-1, 0, 1) / pivot.where(pivot.ne(0), 1) * row
        x = x.narrow(-2, 1, rest - 1).narrow(-1, 1, rest - 1)
    return result.reshape(batch)
