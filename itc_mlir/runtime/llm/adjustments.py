"""What the settings do to the logits before a token is chosen, greedily or by sampling."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from itc_mlir.runtime.llm.cache import Ids
from itc_mlir.runtime.llm.decoding import Logits
from itc_mlir.runtime.llm.settings import Settings
from itc_mlir.runtime.llm.tokens import token_ids
from itc_mlir.support.errors import InputError

Adjustment = Callable[[Ids, Logits], None]
"""It takes the sequence so far, and changes the next token's logits in place."""


def adjustments(
    settings: Settings, prompt: Ids, end: int, stops: Sequence[int], vocabulary: int
) -> Iterator[Adjustment]:
    """Those that are on, in transformers' order. `end` is the length at which generation ends."""

    def existing(ids: Iterable[int]) -> Ids:
        return np.array(sorted({n for n in ids if 0 <= n < vocabulary}), np.int64)

    start = len(prompt)
    if settings.sequence_bias:
        yield _phrase_bias(dict(settings.sequence_bias), "sequence_bias", vocabulary)
    if settings.logit_bias:
        biases = {(token,): bias for token, bias in settings.logit_bias}
        yield _phrase_bias(biases, "logit_bias", vocabulary)
    if (reward := settings.encoder_repetition_penalty or 1) != 1:
        yield lambda _, logits: _penalize(1 / reward, prompt, logits)
    if (penalty := settings.repetition_penalty or 1) != 1:
        yield partial(_penalize, penalty)
    if settings.presence_penalty or settings.frequency_penalty:
        once, each = settings.presence_penalty or 0, settings.frequency_penalty or 0
        yield lambda ids, logits: _charge(once, each, ids[start:], logits)
    if size := settings.no_repeat_ngram_size:
        yield lambda ids, logits: _ban_ngrams(size, ids, ids, logits)
    if settings.encoder_no_repeat_ngram_size:
        yield partial(_ban_ngrams, settings.encoder_no_repeat_ngram_size, prompt)
    if settings.bad_words_ids:
        # Banning a stop token would leave the answer without an end.
        words = set(settings.bad_words_ids) - {(stop,) for stop in stops}
        yield _phrase_bias(dict.fromkeys(words, -np.inf), "bad_words_ids", vocabulary)
    fewest = settings.min_new_tokens
    if (shortest := (settings.min_length or 0) if fewest is None else start + fewest) > start:
        yield partial(_ban, existing(stops), range(shortest))
    for name, length in ("forced_bos_token_id", 1), ("forced_eos_token_id", end - 1):
        if (forced := getattr(settings, name)) is not None:
            yield partial(_force, token_ids(forced, name, vocabulary), length)
    if settings.remove_invalid_values:
        yield _make_finite
    if settings.exponential_decay_length_penalty:
        delay, factor = settings.exponential_decay_length_penalty
        yield partial(_favour_stops, existing(stops), start + delay, factor)
    if settings.suppress_tokens:
        yield partial(_ban, existing(settings.suppress_tokens), range(end))
    if settings.begin_suppress_tokens:
        first_free = start + (start == 1 and settings.forced_bos_token_id is not None)
        yield partial(_ban, existing(settings.begin_suppress_tokens), [first_free])


def _phrase_bias(biases: Mapping[tuple[int, ...], float], name: str, vocabulary: int) -> Adjustment:
    """A phrase's last token gets its bias where the sequence ends with the rest of the phrase."""
    endings = defaultdict[tuple[int, ...], dict[int, float]](dict)
    for phrase, bias in biases.items():
        token_ids(phrase, f"a phrase of {name}", vocabulary)
        endings[phrase[:-1]][phrase[-1]] = bias
    lengths = sorted({len(beginning) for beginning in endings})

    def adjust(ids: Ids, logits: Logits) -> None:
        for length in lengths:
            if length <= len(ids) and (found := endings.get((*ids[len(ids) - length :].tolist(),))):
                logits[list(found)] += np.array(list(found.values()), np.float32)

    return adjust


def _penalize(penalty: float, ids: Ids, logits: Logits) -> None:
    seen = logits[ids]
    logits[ids] = np.where(seen < 0, seen * penalty, seen / penalty)


def _charge(once: float, each: float, answer: Ids, logits: Logits) -> None:
    tokens, counts = np.unique(answer, return_counts=True)
    logits[tokens] -= (once + each * counts).astype(np.float32)


def only_allowed(allowed_after: Callable[[Ids], Any], ids: Ids, logits: Logits) -> None:
    """The caller's function gives a mask over the vocabulary, or the ids that may come next."""
    mask = np.asarray(allowed_after(ids.copy()))
    if mask.dtype != bool:
        given, mask = token_ids(mask, "allowed_tokens", len(logits)), np.zeros(len(logits), bool)
        mask[given] = True
    if mask.shape != logits.shape:
        raise InputError(
            f"allowed_tokens must give a mask of shape [{len(logits)}], not {[*mask.shape]}"
        )
    logits[~mask] = -np.inf
    if logits.max() == -np.inf:
        raise InputError(f"allowed_tokens and the settings leave no token after {len(ids)} tokens")


def _ban_ngrams(size: int, source: Ids, ids: Ids, logits: Logits) -> None:
    """Ban each token that would complete an n-gram of the source."""
    if len(source) >= size:
        ngrams, beginning = sliding_window_view(source, size), ids[len(ids) - size + 1 :]
        logits[ngrams[(ngrams[:, :-1] == beginning).all(1), -1]] = -np.inf


def _ban(tokens: Ids, lengths: Sequence[int], ids: Ids, logits: Logits) -> None:
    if len(ids) in lengths:
        logits[tokens] = -np.inf


def _force(tokens: Ids, length: int, ids: Ids, logits: Logits) -> None:
    if len(ids) == length:
        logits.fill(-np.inf)
        logits[tokens] = 0


def _make_finite(_: Ids, logits: Logits) -> None:
    np.nan_to_num(logits, copy=False)


def _favour_stops(stops: Ids, start: int, factor: float, ids: Ids, logits: Logits) -> None:
    if len(ids) > start:
        allowed = stops[np.isfinite(logits[stops])]
        with np.errstate(all="ignore"):
            growth = np.float32(np.float64(factor) ** (len(ids) - start) - 1)
            logits[allowed] += np.abs(logits[allowed]) * growth
