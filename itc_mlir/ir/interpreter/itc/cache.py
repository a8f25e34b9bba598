"""The key-value cache."""

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import Array
from itc_mlir.ir.interpreter.execution import semantics
from itc_mlir.ir.interpreter.itc.contraction import by_query_head
from itc_mlir.ir.interpreter.itc.indexing import checked_indices
from itc_mlir.ir.interpreter.itc.normalization import softmax


@semantics.register
def _update_cache(op: itc.UpdateCacheOp, cache: Array, rows: Array, position: Array) -> Array:
    places, result = checked_indices(op, position, op.positions), cache.copy()
    result[:, :, places if places.ndim else places + np.arange(rows.shape[2])] = rows
    return result


@semantics.register
def _cached_attention(
    op: itc.CachedAttentionOp, query: Array, key: Array, value: Array, position: Array
) -> Array:
    start = int(checked_indices(op, position, op.positions))
    filled = start + query.shape[2]
    key, value = (by_query_head(cache[:, :, :filled], query) for cache in (key, value))
    scores = query @ key.swapaxes(-1, -2) * op.scale.value.data
    if op.softcap is not None:
        scores = np.tanh(scores / op.softcap.value.data) * op.softcap.value.data
    ages = np.arange(start, filled)[:, None] - np.arange(filled)
    return softmax(np.where((ages >= 0) & (ages < op.reach), scores, -np.inf), -1) @ value


@semantics.register
def _paged_attention(
    op: itc.PagedAttentionOp,
    query: Array,
    key: Array,
    value: Array,
    table: Array,
    spans: Array,
    bias: Array | None = None,
) -> Array:
    result = np.empty((*query.shape[:3], value.shape[3]), query.dtype)
    checked_indices(op, spans[:, 0], len(table))
    checked_indices(op, spans[:, 1:] - [0, 1], table.shape[1])
    for token, (sequence, first, stop) in enumerate(spans):
        checked_indices(op, np.asarray(stop - first - 1), table.shape[1])
        slots = checked_indices(op, table[sequence, first:stop], key.shape[2])
        keys, values = (
            by_query_head(x[:, :, slots].astype(query.dtype), query) for x in (key, value)
        )
        scores = query[:, :, token, None] @ keys.swapaxes(-1, -2) * op.scale.value.data
        if op.softcap is not None:
            scores = np.tanh(scores / op.softcap.value.data) * op.softcap.value.data
        if bias is not None:
            scores += bias[:, token, None, first:stop]
        result[:, :, token, None] = softmax(scores, -1) @ values
    return result
