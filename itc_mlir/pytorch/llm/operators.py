"""The cache's ops as PyTorch operators, so that they pass through `torch.export` whole."""

from typing import Any

import torch
from torch import Tensor

from itc_mlir.dialects import itc
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.torch.converters.registry import Call, converts


@torch.library.custom_op("itc::update_cache", mutates_args=())
def update_cache(cache: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
    return cache.index_copy(2, slots, rows)


@torch.library.custom_op("itc::paged_attention", mutates_args=())
def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    table: Tensor,
    spans: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    results = list[Tensor]()
    for token, (sequence, first, stop) in enumerate(spans.tolist()):
        keys, values = (cache[0, :, table[sequence, first:stop]] for cache in (key, value))
        scores = query[0, :, token].unflatten(0, (len(keys), -1)) @ keys.mT * scale
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        if bias is not None:
            scores += bias[:, token, first:stop].reshape(scores.shape)
        results.append((scores.softmax(-1) @ values).flatten(0, 1))
    return torch.stack(results, 1)[None]


update_cache.register_fake(lambda cache, *_: torch.empty_like(cache))
paged_attention.register_fake(
    lambda query, _, value, *rest: query.new_empty(*query.shape[:3], value.shape[3])
)


@converts("itc::update_cache")
def _update_cache(call: Call, cache: Value, rows: Value, slots: Value) -> Value:
    return cache.apply(itc.UpdateCacheOp, rows, slots)


@converts("itc::paged_attention")
def _paged_attention(call: Call, query: Value, *arguments: Any) -> Value:
    *operands, scale, softcap = arguments
    return query.apply(itc.PagedAttentionOp, *operands, scale=scale, softcap=softcap)
