"""The cache's ops as PyTorch operators, so that they pass through `torch.export` whole."""

import torch
from torch import Tensor

from itc_mlir.dialects import itc
from itc_mlir.frontend.converters.registry import Call, converts
from itc_mlir.graph.values import Value


@torch.library.custom_op("itc::update_cache", mutates_args=())
def update_cache(cache: Tensor, rows: Tensor, position: Tensor) -> Tensor:
    return cache.index_copy(2, position + torch.arange(rows.shape[2]), rows)


@torch.library.custom_op("itc::cached_attention", mutates_args=())
def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    position: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scale
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    seen = visible(position + torch.arange(query.shape[2]), key.shape[2], window)
    return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ value


def visible(positions: Tensor, length: int, window: int | None) -> Tensor:
    """Which of `length` keys the query at each position sees."""
    ages = positions[:, None] - torch.arange(length)
    return (ages >= 0) & (ages < (window or length))


update_cache.register_fake(lambda cache, *_: torch.empty_like(cache))
cached_attention.register_fake(
    lambda query, _, value, *rest: query.new_empty(*query.shape[:3], value.shape[3])
)


@converts("itc::update_cache")
def _update_cache(call: Call, cache: Value, rows: Value, position: Value) -> Value:
    return cache.apply(itc.UpdateCacheOp, rows, position)


@converts("itc::cached_attention")
def _cached_attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    position: Value,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Value:
    settings = {"scale": scale, "window": window, "softcap": softcap}
    return query.apply(itc.CachedAttentionOp, key, value, position, **settings)
