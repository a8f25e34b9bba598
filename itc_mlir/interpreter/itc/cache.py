"""The key-value cache."""

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import Array
from itc_mlir.interpreter.execution import semantics
from itc_mlir.interpreter.itc.contraction import by_query_head
from itc_mlir.interpreter.itc.indexing import checked_indices
from itc_mlir.interpreter.itc.normalization import softmax


@semantics.register
def _update_cache(op: itc.UpdateCacheOp, cache: Array, rows: Array, position: Array) -> Array:
    start, result = int(checked_indices(op, position, op.positions)), cache.copy()
    result[:, :, start : start + rows.shape[2]] = rows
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
