"""A SentenceTransformer's `encode`, inside which its model need not compute the padding."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

from torch import Tensor
from torch.nn import Module

from itc_mlir.importers.torch.copying import Wrapper
from itc_mlir.pytorch.pooling import pools_through_mask, without_padding

_ARGUMENTS_BEFORE_OUTPUT_VALUE = 5
_pooled = ContextVar[Module | None]("pooled", default=None)


def encoding(base: Any) -> Callable[..., Any]:
    @wraps(original := base.encode)
    def encode(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        wanted, model = kwargs.get("output_value", "sentence_embedding"), self.itc_original
        is_plain = len(args) <= _ARGUMENTS_BEFORE_OUTPUT_VALUE and wanted == "sentence_embedding"
        is_plain = is_plain and base.encode is original and pools_through_mask(model)
        reset = _pooled.set(model[0].auto_model if is_plain else None)
        try:
            return base.encode(self, *args, **kwargs)
        finally:
            _pooled.reset(reset)

    return encode


def is_pooled(module: Module, kwargs: Any) -> bool:
    return _pooled.get() is module and isinstance(kwargs.get("attention_mask"), Tensor)


class WithoutPadding(Wrapper):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result, mask = super().forward(*args, **kwargs), kwargs["attention_mask"]
        hidden = getattr(result, "last_hidden_state", None)
        if hidden is not None and hidden.shape[:-1] == mask.shape:
            result.last_hidden_state = without_padding(hidden, mask)
        return result
