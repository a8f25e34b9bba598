"""Keeps the time that transformers' loop spends between two steps small beside the steps."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers
from threadpoolctl import ThreadpoolController
from torch import Tensor

from itc_mlir.pytorch.accelerating.fallbacks import WHY_NO_STEPS
from itc_mlir.runtime.threads import holding_thread_limit

_LEAST_PRUNED = 4
"""Pruning pays if it leaves at most one token in so many."""


@dataclass
class Run:
    """One call of `generate`."""

    options: Mapping[str, Any]
    limits: ExitStack = field(default_factory=ExitStack)
    encoded: dict[str, Any] | None = None
    """The decoder's inputs, where its tokens are to be aligned with them afterwards."""


running = ContextVar[Run | None]("running", default=None)


def generate(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        stack.callback(running.reset, running.set(run := Run(kwargs)))
        stack.callback(WHY_NO_STEPS.reset, WHY_NO_STEPS.set(WHY_NO_STEPS.get()))
        with run.limits:
            return original(*args, **kwargs)


def keep_pytorch_to_this_thread() -> None:
    """While steps run natively. Its workers would spin on the cores that the next step needs."""
    run = running.get()
    assistant = run and run.options.get("assistant_model")
    if run and (assistant is None or hasattr(assistant, "itc_part")):
        run.limits.enter_context(holding_thread_limit())
        run.limits.enter_context(_openmp().limit(limits=1))


def hand_over_to_pytorch(reason: str = "") -> None:
    """It gets its threads back."""
    if run := running.get():
        run.limits.close()
        WHY_NO_STEPS.set(reason or WHY_NO_STEPS.get())


@cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")


def best_continuations(model: Any, original: Callable[..., Any], /, **given: Any) -> Any:
    """Beam search ranks every token of every beam, so it is shown only those that can win."""
    scores, beams = given["accumulated_log_probs"], given["num_beams"]
    count, by_beam = given["beams_to_keep"], scores.numpy().reshape(len(scores), beams, -1)
    if given["do_sample"] or by_beam.shape[2] < _LEAST_PRUNED * count * len(scores):
        return original(**given)
    best = by_beam.max(1)
    least = np.partition(best, -count)[:, -count, None]
    if not np.isfinite(
        least
    ).all():  # Banned tokens tie, and only the whole search breaks ties alike.
        return original(**given)
    tokens = np.flatnonzero(~(best < least).all(0))
    given["accumulated_log_probs"] = torch.from_numpy(
        by_beam[:, :, tokens].reshape(len(scores), -1)
    )
    totals, sequences, origins = original(**given)
    newest = sequences.numpy()[:, :, given["cur_len"]]
    newest[:] = tokens[newest]
    return totals, sequences, origins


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
