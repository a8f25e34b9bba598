"""Linear layers, matrix products and attention."""

from math import prod

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, I64, Shape
from itc_mlir.importers.graph import products
from itc_mlir.importers.graph.control import branch, counted, repeat
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.torch.converters.activations import TRAINING
from itc_mlir.importers.torch.converters.registry import Call, converts


@converts("linear")
def linear(call: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    return products.linear(call.promote(x), call.promote(weight), bias)


@converts("matmul mm bmm mv dot vdot")
def matmul(call: Call, a: Value, b: Value) -> Value:
    return products.matmul(call.promote(a), call.promote(b))


@converts("addmm addmv baddbmm")
def addmm(call: Call, bias: Value, a: Value, b: Value, *, beta: float, alpha: float) -> Value:
    return products.gemm(call.promote(a), call.promote(b), bias, alpha, beta)


@converts("addbmm")
def addbmm(call: Call, bias: Value, a: Value, b: Value, *, beta: float, alpha: float) -> Value:
    product = a.apply(itc.MatmulOp, b).reduce("sum", [0]).reshape(call.shape)
    return products.scaled_sum(bias, beta, product, alpha)


@converts("transformers::grouped_mm_fallback")
def grouped_product(call: Call, x: Value, weights: Value, ends: Value) -> Value:
    """Each run of rows has its own matrix, as the experts of a mixture do. Idle ones do not run."""
    edges = ends.cast(I64).pad(0, 1, 0)

    def multiply(group: Value, result: Value) -> list[Value]:
        first = edges.gather(group, 0)
        count = edges.gather(group + 1, 0) - first

        def write() -> list[Value]:
            rows = x.builder.arange(counted(count, x.shape[0])) + first
            product = x.gather(rows, 0).apply(itc.MatmulOp, weights.gather(group, 0))
            return [result.apply(itc.ScatterOp, rows, product)]

        return branch(count > 0, write, lambda: [result])

    return repeat(0, weights.shape[0], [x.like(0).broadcast(call.shape)], multiply)[0]


@converts("bilinear")
def bilinear(call: Call, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    outputs, left, right = weight.shape
    pairs = a.reshape([*a.shape, 1]) * b.reshape([*b.shape[:-1], 1, right])
    features = pairs.reshape([*pairs.shape[:-2], left * right])
    return linear(call, features, weight.reshape([outputs, left * right]), bias)


@converts("scaled_dot_product_attention")
def attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    refuse_if(dropout, TRAINING)
    *batch, heads, _, _ = (1, 1, *call.shape)[-max(len(call.shape), 4) :]
    query, key, value = (x.with_rank(4) for x in (query, key, value))
    key_heads = key.shape[-3] if key.shape[-3] == value.shape[-3] else heads
    if mask is not None:
        mask = mask if mask.dtype == BOOL else query.like(mask)
        mask = _one_batch_axis(mask, tuple(batch)) if len(batch) > 1 else mask
    attended = call.builder.add(
        itc.AttentionOp,
        _one_batch_axis(_with_heads(query, heads), tuple(batch)),
        *(_one_batch_axis(_with_heads(x, key_heads), tuple(batch)) for x in (key, value)),
        mask,
        scale=max(query.shape[-1], 1) ** -0.5 if scale is None else scale,
        causal=bool(causal),
    )
    return attended.reshape(call.shape)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Value | None,
    scale: float | None,
) -> tuple[Value, None]:
    operands = query, key, value, attn_mask
    return attention(call, *operands, dropout, causal, scale=scale, enable_gqa=True), None


def _with_heads(x: Value, heads: int) -> Value:
    present = x.shape[-3]
    return x if present == heads else x.gather(np.arange(heads) * present // heads, -3)


def _one_batch_axis(x: Value, batch: Shape) -> Value:
    inner = (1, 1, 1, *x.shape)[-3:]
    return x.broadcast([*batch, *inner]).reshape([prod(batch), *inner])
