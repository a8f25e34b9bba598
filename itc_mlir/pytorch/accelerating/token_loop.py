"""Keeps the time that transformers' loop spends between two steps small beside the steps."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import transformers
from threadpoolctl import ThreadpoolController
from torch import Tensor

from itc_mlir.runtime.threads import holding_thread_limit

_running = ContextVar[ExitStack]("running")


def generate(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        stack.callback(_running.reset, _running.set(stack))
        return original(*args, **kwargs)


def keep_pytorch_to_this_thread() -> None:
    """Until `generate` returns. Its workers would spin on the cores that the next step needs."""
    if stack := _running.get(None):
        stack.enter_context(holding_thread_limit())
        stack.enter_context(_openmp().limit(limits=1))


@cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")


def logits_processors(
    model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    processors = original(*args, **kwargs)
    for number, one in enumerate(processors):
        if type(one) in _QUICK:
            processors[number] = object.__new__(_QUICK[type(one)])
            processors[number].__dict__ = vars(one)
    return processors


def _quick(kind: Any, banned: Callable[[Any, int], Tensor | None]) -> tuple[type, type]:
    """transformers searches the whole vocabulary for the banned tokens at every step."""

    def ban(self: Any, input_ids: Tensor, scores: Tensor) -> Tensor:
        if (tokens := banned(self, input_ids.shape[-1])) is None:
            return scores
        tokens = tokens.long().flatten()
        return scores.index_fill(
            -1, tokens[(tokens >= 0) & (tokens < scores.shape[-1])], -torch.inf
        )

    return kind, type(kind.__name__, (kind,), {"__call__": ban})


_QUICK = dict(
    [
        _quick(transformers.SuppressTokensLogitsProcessor, lambda self, _: self.suppress_tokens),
        _quick(
            transformers.SuppressTokensAtBeginLogitsProcessor,
            lambda self, n: self.begin_suppress_tokens if n == self.begin_index else None,
        ),
        _quick(
            transformers.MinLengthLogitsProcessor,
            lambda self, n: self.eos_token_id if n < self.min_length else None,
        ),
        _quick(
            transformers.MinNewTokensLengthLogitsProcessor,
            lambda self, n: (
                self.eos_token_id if n - self.prompt_length_to_skip < self.min_new_tokens else None
            ),
        ),
    ]
)
