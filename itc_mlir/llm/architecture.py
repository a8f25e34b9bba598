"""Finds out what attention a model's layers ask for, by running it on one token."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from itc_mlir.errors import UnsupportedError
from itc_mlir.llm.interception import MaskRule, logits_with
from itc_mlir.llm.operators import visible

_WITHOUT_EFFECT = {"position_ids", "use_cache", "output_attentions", "output_hidden_states"}
_WITHOUT_EFFECT |= {"return_dict", "output_router_logits", "encoder_hidden_states"}
_CHECKED_QUERIES = 64


@dataclass(frozen=True)
class AttentionLayer:
    key_heads: int
    key_features: int
    value_features: int
    scale: float
    window: int | None
    softcap: float | None


def attention_layers(model: Any, max_length: int) -> list[AttentionLayer]:
    """In the order in which they run."""
    layers = list[AttentionLayer]()

    def note(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **settings: Any
    ) -> Tensor:
        if not settings.pop("is_causal", getattr(module, "is_causal", True)):
            raise UnsupportedError("its attention is not causal")
        if key.shape[2] != 1:
            raise UnsupportedError("its attention has keys that are not those of the tokens")
        window = _window(attention_mask, settings.pop("sliding_window", None), max_length)
        scale = settings.pop("scaling", None) or query.shape[3] ** -0.5
        softcap = settings.pop("softcap", None)
        _refuse_settings(settings)
        _, heads, _, features = key.shape
        layers.append(AttentionLayer(heads, features, value.shape[3], scale, window, softcap))
        return query.new_zeros(*query.shape[:3], value.shape[3])

    logits_with(model, note, torch.zeros(1, 1, dtype=torch.int64), torch.arange(1))
    if not layers:
        raise UnsupportedError("it has no attention that goes through transformers' interface")
    return layers


def _window(mask: object, requested: int | None, length: int) -> int | None:
    """The mask decides, where there is one, as it does in eager attention."""
    if mask is None:
        return requested
    if not isinstance(mask, MaskRule):
        raise UnsupportedError("it builds an attention mask of its own")
    queries, zero = torch.linspace(0, length - 1, _CHECKED_QUERIES).long(), torch.tensor(0)
    seen = mask.sees(zero, zero, queries[:, None], torch.arange(length))
    if (seen != visible(queries, length, mask.window)).any():
        raise UnsupportedError("its attention mask is neither causal nor a sliding window")
    return mask.window


def _refuse_settings(settings: dict[str, Any]) -> None:
    if not settings.get("dropout"):
        settings.pop("dropout", None)
    given = {name for name, value in settings.items() if value is not None}
    if unknown := sorted(given - _WITHOUT_EFFECT):
        raise UnsupportedError(f"its attention takes {' and '.join(unknown)}")
