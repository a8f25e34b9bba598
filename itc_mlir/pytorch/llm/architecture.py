"""Finds out what attention a model's layers ask for, by running it on one token."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from itc_mlir.pytorch.llm.interception import MaskRule, Tokens, logits_of
from itc_mlir.support.errors import UnsupportedError

_WITHOUT_EFFECT = {"position_ids", "use_cache", "output_attentions", "output_hidden_states"}
_WITHOUT_EFFECT |= {"return_dict", "output_router_logits", "encoder_hidden_states"}
_CHECKED_QUERIES, _CHECKED_KEYS = 64, 4096


SOURCE_TOKENS = 3
"""The length of a made-up encoder result. Its keys tell cross-attention from self-attention."""


@dataclass(frozen=True)
class AttentionLayer:
    number: int
    """Its place in transformers' own cache."""
    key_heads: int
    key_features: int
    value_features: int
    scale: float
    softcap: float | None
    is_cross: bool
    window: int | None = None
    chunk: int | None = None

    def first_key(self, ranks: Tensor) -> Tensor:
        """The first key that the query at each rank sees."""
        if self.chunk:
            return ranks // self.chunk * self.chunk
        return (ranks - (self.window - 1)).clamp(min=0) if self.window else torch.zeros_like(ranks)


def made_up_source(model: Any, count: int) -> Tensor | None:
    if not model.config.is_encoder_decoder:
        return None
    return torch.zeros(count, SOURCE_TOKENS, model.get_encoder().config.hidden_size)


def attention_layers(model: Any) -> list[AttentionLayer]:
    """Of an intercepted model, in the order in which they run."""
    layers = list[AttentionLayer]()

    def note(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **settings: Any
    ) -> Tensor:
        _, heads, keys, features = key.shape
        is_cross = model.config.is_encoder_decoder and keys == SOURCE_TOKENS
        is_causal = settings.pop("is_causal", getattr(module, "is_causal", True))
        if not is_causal and not is_cross:
            raise UnsupportedError("its attention is not causal")
        if keys != 1 and not is_cross:
            raise UnsupportedError("its attention has keys that are not those of the tokens")
        if hasattr(module, "relative_attention_max_distance"):
            settings.pop("position_bias", None)
        scale = settings.pop("scaling", None) or query.shape[3] ** -0.5
        number, softcap = getattr(module, "layer_idx", None) or 0, settings.pop("softcap", None)
        layer = AttentionLayer(number, heads, features, value.shape[3], scale, softcap, is_cross)
        window = settings.pop("sliding_window", None)
        layers.append(layer if is_cross else _with_mask(layer, attention_mask, window))
        _refuse_settings(settings)
        return query.new_zeros(*query.shape[:3], value.shape[3])

    zero = torch.zeros(1, dtype=torch.int64)
    logits_of(model, Tokens(note, zero, zero, zero + 1, zero, made_up_source(model, 1)))
    if not layers:
        raise UnsupportedError("it has no attention that goes through transformers' interface")
    return layers


def _with_mask(layer: AttentionLayer, mask: object, window: int | None) -> AttentionLayer:
    """The mask decides, where there is one, as it does in eager attention."""
    if mask is None:
        return replace(layer, window=window)
    if not isinstance(mask, MaskRule):
        raise UnsupportedError("it builds an attention mask of its own")
    keys, zero = torch.arange(max(_CHECKED_KEYS, 3 * (mask.size or 0))), torch.tensor(0)
    queries = torch.linspace(0, len(keys) - 1, _CHECKED_QUERIES).long()[:, None]
    seen = mask.sees(zero, zero, queries, keys)
    for guess in (replace(layer, window=mask.size), replace(layer, chunk=mask.size)):
        if (seen == ((keys >= guess.first_key(queries)) & (keys <= queries))).all():
            return guess
    raise UnsupportedError("its attention mask is neither causal, a sliding window nor in chunks")


def _refuse_settings(settings: dict[str, Any]) -> None:
    if not settings.get("dropout"):
        settings.pop("dropout", None)
    given = {name for name, value in settings.items() if value is not None}
    if unknown := sorted(given - _WITHOUT_EFFECT):
        raise UnsupportedError(f"its attention takes {' and '.join(unknown)}")
