"""Runs a model's own code, but with our function in the place of each layer's attention."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

Attend = Callable[..., Tensor]
"""Takes a layer's module, query, key, value, mask and keywords, and gives the attended values."""

_IMPLEMENTATION = "itc"
_attend = ContextVar[Attend]("attend")


@dataclass(frozen=True)
class MaskRule:
    """What the model gets in the place of a mask: the rule that would have filled it."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """Of batch, head, query and key indices."""
    window: int | None


def logits_with(model: Any, attend: Attend, ids: Tensor, positions: Tensor) -> Tensor:
    token = _attend.set(attend)
    try:
        with attention_implementation(model, _IMPLEMENTATION):
            # Not through `__call__`, whose tracing hooks know only the modules under the root.
            outputs = model.forward(
                input_ids=ids, position_ids=positions[None], use_cache=False, return_dict=True
            )
    finally:
        _attend.reset(token)
    return outputs.logits


@contextmanager
def attention_implementation(model: Any, name: str) -> Iterator[None]:
    before, model.config._attn_implementation = model.config._attn_implementation, name
    try:
        yield
    finally:
        model.config._attn_implementation = before


def _attention(*operands: Any, **settings: Any) -> tuple[Tensor, None]:
    return _attend.get()(*operands, **settings).transpose(1, 2).contiguous(), None


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> MaskRule:
    return MaskRule(mask_function, local_size)


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
