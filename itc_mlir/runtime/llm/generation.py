"""A compiled causal language model, which generates text with NumPy alone."""

import json
import math
import time
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from numbers import Integral
from types import MappingProxyType
from typing import Annotated, Any

import msgspec
import numpy as np

from itc_mlir.runtime.artifact import Artifact, write_artifact
from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.llm.adjustments import Adjustment, adjustments, only_allowed
from itc_mlir.runtime.llm.cache import BLOCK, Cache, Ids, blocks_for, slot_bytes
from itc_mlir.runtime.llm.conversations import Conversations
from itc_mlir.runtime.llm.decoding import FIRST_POOL, Column, Logits, Steps
from itc_mlir.runtime.llm.drafting import draft
from itc_mlir.runtime.llm.sampling import Shares, log_probabilities, scored, shares_of
from itc_mlir.runtime.llm.scheduler import Scheduler
from itc_mlir.runtime.llm.settings import Settings, settings_for
from itc_mlir.runtime.llm.tokens import token_ids
from itc_mlir.runtime.llm.version_one import WholeCaches
from itc_mlir.support.errors import ExecutionError, InputError
from itc_mlir.support.files import PathLike
from itc_mlir.support.sizes import is_fixed

PAGED, VERSION_ONE = "paged language model", "language model"
WITH_SETTINGS = "configured language model"
"""The kinds of artifact. The last has its own name, so that a reader that would skip the settings
refuses the file."""

Draw = Callable[[Shares], Any]
"""It draws a token with these probabilities."""

_DEFAULT_NEW_TOKENS = 64
_DEFAULT_CACHE_BYTES = 1 << 30
_KEPT_SEQUENCES = 2
"""Finished sequences stay in the cache for later prompts, up to so many of the greatest length."""
_SCORED_AT_ONCE = 32


class Facts(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an artifact keeps beside the programs."""

    stop_tokens: tuple[int, ...]
    max_length: Annotated[int, msgspec.Meta(ge=0)] = 0
    """Version 1 has it in its programs' shapes instead."""
    rescaled_past: int | None = None
    """Past this length, rotary scaling makes a prompt's keys depend on its length."""
    tokenizer: str | None = None
    """The name of the checkpoint on the hub."""
    settings: str | None = None
    """The checkpoint's generation settings, in Python's JSON, which can hold an infinite bias."""


class LanguageModel:
    """A compiled causal language model. It follows its checkpoint's generation settings.

    Calls from many threads share its steps and its key-value cache. None changes another's tokens.
    """

    def __init__(self, programs: Mapping[str, Executable], facts: Facts) -> None:
        self.programs, self.facts = programs, facts
        self.vocabulary: int = programs["token"].outputs[0].shape[-1]
        self.max_length: int = facts.max_length or programs["token"].inputs[2].shape[2]
        """The most tokens that a prompt and its answer can have together."""
        self.settings: Mapping[str, Any] = MappingProxyType(json.loads(facts.settings or "{}"))
        """What the checkpoint's generation config had when the model was compiled."""
        self._use_cache_of(_DEFAULT_CACHE_BYTES)

    @property
    def cache_bytes(self) -> int:
        """The most memory for keys and values. Setting it starts an empty cache."""
        return self._cache_bytes

    @cache_bytes.setter
    def cache_bytes(self, size: int) -> None:
        if not isinstance(size, Integral) or size < 0:
            raise InputError(f"cache_bytes must be a whole number, 0 or more, not {size!r}")
        self._use_cache_of(int(size))

    @property
    def held_tokens(self) -> int:
        """How much of the cache the running calls hold."""
        return self._conversations.held

    def _use_cache_of(self, size: int) -> None:
        if not self.facts.max_length:
            self._conversations, self._cache_bytes = WholeCaches(self.programs), size
            return
        steps, longest = Steps(self.programs), blocks_for(self.max_length)
        block_bytes = BLOCK * slot_bytes(steps.pools)
        cache = Cache.of(steps.pools, max(size // block_bytes, longest), _KEPT_SEQUENCES * longest)
        self._conversations = Conversations(Scheduler(steps, cache, self.facts.rescaled_past))
        self._cache_bytes = cache.blocks * block_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with an empty cache of its own."""
        return type(self), (self.programs, self.facts)

    def generate(self, input_ids: Any, max_new_tokens: int | None = None, **options: Any) -> Any:
        """The prompt and the new ids. It takes `stream`'s options."""
        new = np.array([*self.stream(input_ids, max_new_tokens, **options)], np.int64)
        prompt = np.asarray(input_ids, np.int64)
        return np.append(prompt, new).reshape(*prompt.shape[:-1], -1)

    def stream(
        self,
        input_ids: Any,
        max_new_tokens: int | None = None,
        *,
        stop_tokens: Any = None,
        attention_mask: Any = None,
        allowed_tokens: Callable[[Ids], Any] | None = None,
        **options: Any,
    ) -> Generator[int, None, bool]:
        """Give each new id as soon as it is known, up to and including the first stop token.

        `stop_tokens` are by default the model's. `allowed_tokens` takes the ids so far, and gives
        those that may come next, or a mask. The options are the fields of `Settings`. Each
        overrides the checkpoint's, and None turns it off. Closing the iterator cancels the call.
        """
        if max_new_tokens is not None:
            options["max_new_tokens"] = max_new_tokens
        settings = settings_for({"eos_token_id": self.facts.stop_tokens, **self.settings}, options)
        prompt, stops = self._checked_prompt(input_ids), self._stops(settings, stop_tokens)
        self._require_no_padding(prompt, attention_mask, settings.pad_token_id, stops)
        end = _final_length(settings, len(prompt))
        adjusting = [*adjustments(settings, prompt, end, stops, self.vocabulary)]
        if allowed_tokens is not None:
            if not callable(allowed_tokens):
                raise InputError("allowed_tokens must be a function of the ids so far")
            adjusting.append(partial(only_allowed, allowed_tokens))
        return self._continue(prompt, end, stops, adjusting, settings)

    def logits(self, input_ids: Any) -> Logits:
        """The logits of the token after `input_ids`."""
        with self._conversations.open(len(ids := self._checked_prompt(input_ids))) as conversation:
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
            with self._conversations.open(len(row) - 1) as conversation:
                for known in range(1, len(row)):
                    logits = conversation.predict(row[:known], partial(_what_follows, row))
                    losses.append(-log_probabilities(logits).item(row[known]))
        return float(np.exp(np.mean(losses, dtype=np.float64)))

    def save(self, path: PathLike) -> None:
        """Write the model, without what its cache holds, for `itc_mlir.runtime.load`."""
        older = PAGED if self.facts.max_length else VERSION_ONE
        kind = older if self.facts.settings is None else WITH_SETTINGS
        write_artifact(path, Artifact(kind, self.programs, self.facts))

    def _drawer(self, seed: int | None) -> Draw:
        generator = np.random.default_rng(seed)
        return lambda shares: generator.choice(len(shares), p=shares)

    def _continue(
        self,
        prompt: Ids,
        end: int,
        stops: Sequence[int],
        adjusting: Sequence[Adjustment],
        settings: Settings,
    ) -> Generator[int, None, bool]:
        """It returns whether a stop token ended it."""
        ids = np.resize(prompt, self.max_length)
        draw = self._drawer(settings.seed) if settings.do_sample else None
        deadline = None if settings.max_time is None else time.monotonic() + settings.max_time
        guess = partial(draft, most=settings.prompt_lookup_num_tokens)
        with self._conversations.open(min(end, self.max_length) - 1) as conversation:
            for length in range(len(prompt), end):
                if length == self.max_length:
                    message = f"generation ended because the cache is full (max_length is {length})"
                    warnings.warn(message, stacklevel=2)
                    break
                logits = conversation.predict(ids[:length], guess)
                raw = None if settings.logprobs is None else log_probabilities(logits)
                for adjust in adjusting:
                    adjust(ids[:length], logits)
                choice = draw(shares_of(logits, settings)) if draw else logits.argmax()
                token = ids[length] = int(choice)
                if math.isnan(logits.item(token)):
                    raise ExecutionError(f"the model gives NaN after {length} tokens")
                yield token if raw is None else scored(token, raw, settings.logprobs or 0)
                if token in stops or (deadline is not None and time.monotonic() > deadline):
                    return token in stops
        return False

    def _stops(self, settings: Settings, stop_tokens: Any) -> Sequence[int]:
        if stop_tokens is not None:
            return self._checked_ids(stop_tokens, "stop_tokens").tolist()
        ids = settings.eos_token_id
        return (ids,) if isinstance(ids, int) else ids or ()

    def _require_no_padding(
        self, prompt: Ids, mask: Any, pad: int | None, stops: Sequence[int]
    ) -> None:
        """Without a mask, transformers hides each padding token that is not a stop token too."""
        if mask is not None:
            if not np.asarray(mask).all():
                raise InputError("the attention mask hides tokens: give the prompt without padding")
        elif pad not in (None, *stops, *self.facts.stop_tokens) and pad in prompt:
            raise InputError(
                f"the prompt holds {pad}, which is the pad_token_id: give it without padding\n"
                "hint: set pad_token_id=None in the call to have it read as any other token"
            )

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
        return token_ids(given, subject, self.vocabulary)


def _what_follows(row: Ids, known: Ids) -> Ids:
    return row[len(known) : len(known) + _SCORED_AT_ONCE - 1]


def _final_length(settings: Settings, prompt_length: int) -> int:
    if settings.max_new_tokens is not None:
        return prompt_length + settings.max_new_tokens
    if settings.max_length is None:
        return prompt_length + _DEFAULT_NEW_TOKENS
    if settings.max_length <= prompt_length:
        raise InputError(
            f"the prompt has {prompt_length} tokens, but the generation settings have "
            f"max_length={settings.max_length}\nhint: give max_new_tokens"
        )
    return settings.max_length


def load_language_model(artifact: Artifact) -> LanguageModel:
    facts = msgspec.convert(artifact.metadata, Facts)
    return LanguageModel(artifact.executables, checked_facts(artifact.executables, facts))


def checked_facts(programs: Mapping[str, Executable], facts: Facts) -> Facts:
    prompt, token = programs["prompt"], programs["token"]
    # The programs get bare addresses, so they must take just the memory that they will be given.
    match [spec.shape for spec in (*prompt.inputs[:4], *token.inputs[:1], *token.outputs)]:
        case [(1, chunk), (), (1, _, length, _), _, (1, 1), (1, 1, _)] if not facts.max_length:
            if chunk <= length and prompt.inputs[1:] == token.inputs[1:] and not prompt.outputs:
                return facts
        case [(_, columns), (1,), (1, _), (1, _, _, _), (1, _), (1, _)] if facts.max_length:
            is_alike = (prompt.inputs[1:], prompt.outputs) == (token.inputs[1:], token.outputs)
            batch = programs.get("batch", prompt)
            is_alike &= batch.inputs[FIRST_POOL:] == token.inputs[FIRST_POOL:]
            if is_alike and columns == len(Column) and not is_fixed(prompt.inputs[0].shape[0]):
                return facts
    raise ValueError("its programs are not those of a language model")
