"""The probabilities that the next token is drawn with."""

import math

import numpy as np
from numpy.typing import NDArray

from itc_mlir.runtime.llm.decoding import Logits
from itc_mlir.runtime.llm.settings import Filters
from itc_mlir.support.errors import ExecutionError

Shares = NDArray[np.float32]

_LEAST_TEMPERATURE = 1e-20
"""It is as good as greedy, and a lower one would make the scores overflow."""
_TOP_H_CANDIDATES = 100
"""transformers measures the entropy of only this many of the likeliest tokens."""


class Token(int):
    """An id, with the log-probabilities that the model gave before any setting changed them."""

    logprob: float
    top: dict[int, float]
    """The likeliest ids, from the first."""


def log_probabilities(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def scored(id_: int, logprobs: Logits, count: int) -> Token:
    token, count = Token(id_), min(count, len(logprobs))
    top = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    token.logprob = logprobs.item(id_)
    token.top = {n: logprobs.item(n) for n in sorted(top, key=lambda n: (-logprobs[n], n))}
    return token


def shares_of(logits: Logits, filters: Filters) -> Shares:
    """Each token's probability. Each filter, in transformers' order, sees what the last left."""
    with np.errstate(all="ignore"):
        scores = logits / np.float32(max(filters.temperature or 1, _LEAST_TEMPERATURE))
        shares = np.exp(scores - scores.max())
    if np.isnan(shares).any():
        raise ExecutionError(
            "cannot sample: the logits, over the temperature, are not finite, "
            "or the settings ban every token"
        )
    if filters.top_h is not None:
        _keep_entropy(shares, filters.top_h)
    if filters.top_k and filters.top_k < len(shares):
        shares[scores < np.partition(scores, -filters.top_k)[-filters.top_k]] = 0
    if filters.top_p is not None and filters.top_p < 1:
        _keep_mass(shares, filters.top_p)
    if filters.min_p:
        shares[shares < filters.min_p * shares.max()] = 0
    if filters.typical_p is not None and filters.typical_p < 1:
        _keep_typical(shares, filters.typical_p)
    if filters.epsilon_cutoff and filters.epsilon_cutoff < 1:
        _drop_below(shares, filters.epsilon_cutoff)
    if (eta := filters.eta_cutoff) and eta < 1:
        entropy = _entropy_terms(shares[shares > 0]).sum()
        _drop_below(shares, min(eta, math.sqrt(eta) * math.exp(-entropy)))
    return shares / shares.sum()


def _ascending(shares: Shares) -> NDArray[np.intp]:
    """The tokens that are left, from the least likely."""
    return (left := np.flatnonzero(shares))[shares[left].argsort()]


def _entropy_terms(shares: Shares) -> Shares:
    return shares / shares.sum() * (np.log(shares.sum()) - np.log(shares))


def _keep_entropy(shares: Shares, fraction: float) -> None:
    """Keep the likeliest tokens that make up at most that fraction of the entropy."""
    descending = _ascending(shares)[::-1]
    terms = _entropy_terms(shares[descending[:_TOP_H_CANDIDATES]]).cumsum()
    shares[descending[max(1, np.count_nonzero(terms <= fraction * terms[-1])) :]] = 0


def _keep_mass(shares: Shares, mass: float) -> None:
    ascending = _ascending(shares)
    is_in_tail = shares[ascending].cumsum() <= (1 - mass) * shares.sum()
    shares[ascending[:-1][is_in_tail[:-1]]] = 0


def _keep_typical(shares: Shares, mass: float) -> None:
    """Keep that mass of the tokens whose surprise is nearest to the expected surprise."""
    left, total = np.flatnonzero(shares), shares.sum()
    surprise = np.log(total) - np.log(shares[left])
    distance = np.abs(surprise - _entropy_terms(shares[left]).sum())
    nearest = distance.argsort()
    last = np.count_nonzero(shares[left[nearest]].cumsum()[:-1] < mass * total)
    shares[left[distance > distance[nearest[last]]]] = 0


def _drop_below(shares: Shares, probability: float) -> None:
    """The likeliest token always stays."""
    shares[shares < min(probability * shares.sum(), shares.max())] = 0
