"""Convolution, matrix products and attention."""

from math import prod

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, FLOATS, I8, I32, I64, Array, dtype_of, shape_of
from itc_mlir.ir.interpreter.execution import semantics
from itc_mlir.ir.interpreter.itc.indexing import checked_indices
from itc_mlir.ir.interpreter.itc.normalization import softmax
from itc_mlir.ir.interpreter.itc.pooling import windows
from itc_mlir.ir.interpreter.numerics import exact_product_dtype, multiply_matrices

_MOST_WIDENED = 1 << 24
_MOST_PATCH_ELEMENTS = _MOST_SCORES = 1 << 22


def _factors(op: itc.WeightedOp, x: Array, weight: Array) -> tuple[Array, Array]:
    """The real values to multiply, in a dtype that keeps sums of integers exact."""
    if x.dtype in FLOATS:
        dtype = dtype_of(op.result)
        return x.astype(dtype, copy=False), weight.astype(dtype, copy=False)
    x, weight = x.astype(I32) - op.zero_point.value.data, weight.astype(I8, copy=False)
    working = exact_product_dtype(x, weight, prod(weight.shape[1:]))
    return x.astype(working), weight.astype(working)


def _as_result(op: itc.WeightedOp, sums: Array) -> Array:
    dtype = dtype_of(op.result)
    return sums if dtype in FLOATS else sums.astype(I64).astype(dtype)


@semantics.register
def _conv(op: itc.ConvOp, x: Array, weight: Array, bias: Array | None = None) -> Array:
    x, weight = _factors(op, x, weight)
    groups, rank = op.groups.value.data, x.ndim - 2
    filters = weight.reshape(groups, len(weight) // groups, prod(weight.shape[1:]))
    # [batch, channels, *window, *positions]: each position's patch becomes a matrix's column.
    patches = np.moveaxis(windows(x, op.window, 0), range(2, 2 + rank), range(-rank, 0))
    sums = np.empty(shape_of(op.result), x.dtype)
    rows = sums.shape[2]
    band = max(1, _MOST_PATCH_ELEMENTS * rows // max(1, prod(patches.shape[1:])))
    for sample in range(len(x)):
        for first in range(0, rows, band):
            target = sums[sample, :, first : first + band]
            part = patches[sample, ..., first : first + band, *[slice(None)] * (rank - 1)]
            columns = part.reshape(groups, filters.shape[2], prod(target.shape[1:]))
            target[...] = (filters @ np.ascontiguousarray(columns)).reshape(target.shape)
    if bias is not None:
        sums += bias.reshape(len(bias), *(1,) * rank)
    return _as_result(op, sums)


@semantics.register
def _linear(op: itc.LinearOp, x: Array, weight: Array, bias: Array | None = None) -> Array:
    """A band of the weight at a time, since a whole vocabulary's is large once it is widened."""
    rows, count = x.reshape(prod(x.shape[:-1]), x.shape[-1]), weight.size // _MOST_WIDENED + 1
    bands = (_factors(op, rows, band) for band in np.array_split(weight, count))
    sums = np.concatenate([left @ right.T for left, right in bands], 1).reshape(shape_of(op.result))
    return _as_result(op, sums if bias is None else sums + bias)


@semantics.register
def _matmul(op: itc.MatmulOp, lhs: Array, rhs: Array) -> Array:
    return multiply_matrices(lhs, rhs, lhs.dtype)


def by_query_head(shared: Array, query: Array) -> Array:
    return shared.repeat(query.shape[1] // shared.shape[1], axis=1)


@semantics.register
def _attention(
    op: itc.AttentionOp, query: Array, key: Array, value: Array, mask: Array | None = None
) -> Array:
    return _attend(op, query, key, value, mask)


@semantics.register
def _packed_attention(
    op: itc.PackedAttentionOp, query: Array, key: Array, value: Array, mask: Array, ends: Array
) -> Array:
    lengths, results = np.diff(ends, prepend=0), list[Array]()
    checked_indices(op, ends - 1, query.shape[2])
    checked_indices(op, lengths - 1, mask.shape[3])
    checked_indices(op, query.shape[2] - ends[-1:], 1)
    for end, n, own in zip(ends, lengths, np.broadcast_to(mask, op.padded_scores), strict=True):
        rows = np.s_[:, :, end - n : end]
        results.append(_attend(op, query[rows], key[rows], value[rows], own[:, :n, :n]))
    return np.concatenate(results, 2)


def _attend(
    op: itc.AttentionOp | itc.PackedAttentionOp,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
) -> Array:
    """A band of queries at a time, so that memory does not grow with the square of the length."""
    key, value = by_query_head(key, query), by_query_head(value, query)
    queries, keys = query.shape[2], key.shape[2]
    mask = None if mask is None else np.broadcast_to(mask, (*query.shape[:3], keys))
    band = max(1, _MOST_SCORES // max(1, prod(key.shape[:3])))
    result = np.empty((*query.shape[:3], value.shape[3]), query.dtype)
    for first in range(0, queries, band):
        rows = np.s_[:, :, first : first + band]
        scores = query[rows] @ key.swapaxes(-1, -2) * op.scale.value.data
        if mask is not None:
            part = mask[rows]
            scores = np.where(part, scores, -np.inf) if mask.dtype == BOOL else scores + part
        if op.causal is not None:
            scores = np.where(np.tri(scores.shape[2], keys, first, BOOL), scores, -np.inf)
        weights = softmax(scores, -1)
        if op.nan_if_blind is None:
            weights = np.where(np.isneginf(scores).all(axis=-1, keepdims=True), 0, weights)
        result[rows] = weights @ value
    return result


@semantics.register
def _rotary(op: itc.RotaryOp, x: Array, cos: Array, sin: Array) -> Array:
    first, second = np.split(x, 2, axis=-1)
    return x * cos + np.concatenate([-second, first], axis=-1) * sin
