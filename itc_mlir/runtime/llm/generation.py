"""A compiled causal language model, which generates text with NumPy alone."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Annotated, Any

import msgspec
import numpy as np

from itc_mlir.runtime.artifact import Artifact, write_artifact
from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.llm.conversations import (
    Conversation,
    PagedConversation,
    VersionOneConversation,
)
from itc_mlir.runtime.llm.decoding import Column, Ids, Logits, Steps
from itc_mlir.runtime.llm.sampling import Chooser, Sampling
from itc_mlir.support.errors import ExecutionError, InputError
from itc_mlir.support.files import PathLike
from itc_mlir.support.sizes import is_fixed

PAGED, VERSION_ONE = "paged language model", "language model"
"""The kinds of artifact."""


class Facts(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an artifact keeps beside the programs."""

    stop_tokens: tuple[int, ...]
    max_length: Annotated[int, msgspec.Meta(ge=0)] = 0
    """Version 1 has it in its programs' shapes instead."""
    rescaled_past: int | None = None
    """Past this length, rotary scaling makes a prompt's keys depend on its length."""
    tokenizer: str | None = None
    """The name of the checkpoint on the hub."""


class LanguageModel:
    """A compiled causal language model. It is greedy unless a sampling option is set.

    Each running call has a key-value cache of its own, and takes the idle one that holds the most
    of its prompt.
    """

    def __init__(self, programs: Mapping[str, Executable], facts: Facts) -> None:
        self._programs, self.facts = programs, facts
        self._vocabulary: int = programs["token"].outputs[0].shape[-1]
        self.max_length: int = facts.max_length or programs["token"].inputs[2].shape[2]
        """The most tokens that a prompt and its answer can have together."""
        self._idle = [self._new_conversation()]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with an empty cache of its own."""
        return type(self), (self._programs, self.facts)

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int = 64,
        *,
        attention_mask: Any = None,
        **options: Any,
    ) -> Any:
        """The prompt and the new ids. It takes `stream`'s options."""
        if attention_mask is not None and not np.asarray(attention_mask).all():
            raise InputError("the attention mask hides tokens: give the prompt without padding")
        if unknown := options.keys() - (known := type(self).stream.__kwdefaults__ or {}):
            raise InputError(f"{min(unknown)} is not an option; the options are {', '.join(known)}")
        new = np.array([*self.stream(input_ids, max_new_tokens, **options)], np.int64)
        prompt = np.asarray(input_ids, np.int64)
        return np.append(prompt, new).reshape(*prompt.shape[:-1], -1)

    def stream(
        self,
        input_ids: Any,
        max_new_tokens: int = 64,
        *,
        stop_tokens: Any = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Give each new id as soon as it is known, up to and including the first stop token.

        `stop_tokens` are by default the model's. `top_k` is off if it is absent or 0.
        """
        sampling = Sampling(do_sample, temperature, top_k, top_p, seed)
        prompt, stops = self._checked_prompt(input_ids), self.facts.stop_tokens
        if not isinstance(max_new_tokens, Integral) or max_new_tokens < 0:
            raise InputError(
                f"max_new_tokens must be a whole number, 0 or more, not {max_new_tokens!r}"
            )
        if stop_tokens is not None:
            stops = self._checked_ids(stop_tokens, "stop_tokens").tolist()
        choose = self._chooser(sampling) if sampling.is_on else np.ndarray.argmax
        return self._continue(prompt, max_new_tokens, frozenset(stops), choose)

    def logits(self, input_ids: Any) -> Logits:
        """The logits of the token after `input_ids`."""
        with self._conversation(ids := self._checked_prompt(input_ids)) as conversation:
            return conversation.predict(ids)

    def perplexity(self, input_ids: Any, row_length: int = 256) -> float:
        """Cut the ids into rows, and predict each id from those before it in its row."""
        ids = self._checked_ids(input_ids, "the text")
        if not isinstance(row_length, Integral) or not 2 <= row_length <= self.max_length:
            raise InputError(f"a row must have 2 to {self.max_length} tokens, not {row_length!r}")
        if len(ids) < 2:
            raise InputError(f"perplexity needs at least 2 tokens, but the text has {len(ids)}")
        losses = list[float]()
        for row in np.split(ids, range(row_length, len(ids), row_length)):
            with self._conversation(row[:1]) as conversation:
                for known in range(1, len(row)):
                    logits = conversation.predict(row[:known])
                    logits -= logits.max()
                    losses.append(np.log(np.exp(logits).sum()) - logits[row[known]])
        return float(np.exp(np.mean(losses, dtype=np.float64)))

    def save(self, path: PathLike) -> None:
        """Write the model, without what its cache holds, for `itc_mlir.runtime.load`."""
        kind = PAGED if self.facts.max_length else VERSION_ONE
        write_artifact(path, Artifact(kind, self._programs, self.facts))

    def _chooser(self, sampling: Sampling) -> Chooser:
        return sampling.chooser()

    def _new_conversation(self) -> Conversation:
        if not self.facts.max_length:
            return VersionOneConversation(self._programs)
        return PagedConversation(Steps(self._programs), self.max_length)

    @contextmanager
    def _conversation(self, prompt: Ids) -> Iterator[Conversation]:
        for taken in sorted(self._idle, key=lambda one: -one.shared_with(prompt)):
            with suppress(ValueError):  # Another thread was first.
                self._idle.remove(taken)
                break
        else:
            taken = self._new_conversation()
        if (limit := self.facts.rescaled_past) is not None:
            taken.forget(beyond=limit if len(prompt) <= limit else 0)
        try:
            yield taken
        finally:
            self._idle.append(taken)

    def _continue(
        self, prompt: Ids, count: int, stops: Collection[int], choose: Chooser
    ) -> Iterator[int]:
        ids = np.resize(prompt, self.max_length)
        with self._conversation(prompt) as conversation:
            for length in range(len(prompt), len(prompt) + count):
                if length == self.max_length:
                    message = f"generation ended because the cache is full (max_length is {length})"
                    warnings.warn(message, stacklevel=2)
                    return
                logits = conversation.predict(ids[:length])
                token = ids[length] = int(choose(logits))
                if math.isnan(logits.item(token)):
                    raise ExecutionError(f"the model gives NaN after {length} tokens")
                yield token
                if token in stops:
                    return

    def _checked_prompt(self, input_ids: Any) -> Ids:
        ids = self._checked_ids(input_ids, "the prompt")
        if not len(ids):
            raise InputError("the prompt is empty: it needs at least one token")
        if len(ids) > self.max_length:
            raise InputError(
                f"the prompt has {len(ids)} tokens, but max_length is {self.max_length}\n"
                "hint: shorten it, or compile with a larger max_length"
            )
        return ids

    def _checked_ids(self, given: Any, subject: str) -> Ids:
        return token_ids(given, subject, self._vocabulary)


def load_language_model(artifact: Artifact) -> LanguageModel:
    prompt, token = artifact.executables["prompt"], artifact.executables["token"]
    facts = msgspec.convert(artifact.metadata, Facts)
    # The programs get bare addresses, so they must take just the memory that they will be given.
    match [spec.shape for spec in (*prompt.inputs[:4], *token.inputs[:1], *token.outputs)]:
        case [(1, chunk), (), (1, _, length, _), _, (1, 1), (1, 1, _)] if not facts.max_length:
            if chunk <= length and prompt.inputs[1:] == token.inputs[1:] and not prompt.outputs:
                return LanguageModel(artifact.executables, facts)
        case [(_, columns), (1,), (1, _), (1, _, _, _), (1, _), (1, _)] if facts.max_length:
            is_alike = (prompt.inputs[1:], prompt.outputs) == (token.inputs[1:], token.outputs)
            if is_alike and columns == len(Column) and not is_fixed(prompt.inputs[0].shape[0]):
                return LanguageModel(artifact.executables, facts)
    raise ValueError("its programs are not those of a language model")


def token_ids(given: Any, subject: str, vocabulary: int) -> Ids:
    """One sequence of ids, from a list, an array or a tensor of shape `[n]` or `[1, n]`."""
    try:
        ids = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{subject} must be token ids: {error}") from error
    if ids.size and ids.dtype.kind not in "iu":
        kind = ids.dtype if hasattr(given, "dtype") else type(given).__name__
        raise InputError(f"{subject} must be integer token ids, not {kind}")
    if ids.ndim > 1 and ids.shape[:-1] != (1,):
        raise InputError(f"{subject} must be one sequence, not a batch of shape {[*ids.shape]}")
    ids = ids.reshape(-1)
    if len(outside := np.flatnonzero((ids < 0) | (ids >= vocabulary))):
        raise InputError(
            f"{subject} has the id {ids[outside[0]]} at position {outside[0]}, "
            f"which is outside the vocabulary of {vocabulary} tokens"
        )
    return ids.astype(np.int64)
