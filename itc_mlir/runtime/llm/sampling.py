"""Picks the next token from logits."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from itc_mlir.runtime.llm.decoding import Logits
from itc_mlir.support.errors import ExecutionError, InputError

Chooser = Callable[[Logits], Any]


@dataclass(frozen=True)
class Sampling:
    """The options mean what they do in transformers, and are checked when this is made."""

    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        ranges = {"seed": (Integral, 2**64 - 1)}
        if self.is_on:
            ranges |= {
                "temperature": (Real, np.inf),
                "top_k": (Integral, np.inf),
                "top_p": (Real, 1),
            }
        for name, (kind, most) in ranges.items():
            value: Any = getattr(self, name)
            if value is not None and not (isinstance(value, kind) and 0 <= value <= most):  # pyright: ignore[reportOperatorIssue]
                noun = "a whole number" if kind is Integral else "a number"
                limit = "or more" if most == np.inf else f"to {most}"
                raise InputError(f"{name} must be {noun}, 0 {limit}, not {value!r}")

    @property
    def is_on(self) -> bool:
        is_asked = (self.temperature, self.top_k, self.top_p) != (None, None, None)
        return (is_asked if self.do_sample is None else self.do_sample) and self.temperature != 0

    def shares(self, logits: Logits) -> Logits:
        """Each token's probability, after the temperature, `top_k` and `top_p` in that order."""
        with np.errstate(all="ignore"):
            scores = logits / np.float32(self.temperature or 1)
            shares = np.exp(scores - scores.max())
        if np.isnan(shares).any():
            raise ExecutionError("cannot sample: the logits, over the temperature, are not finite")
        if self.top_k and self.top_k < len(shares):
            shares[scores < np.partition(scores, -self.top_k)[-self.top_k]] = 0
        if self.top_p is not None and self.top_p < 1:
            ascending = (kept := np.flatnonzero(shares))[shares[kept].argsort()]
            is_in_tail = shares[ascending].cumsum() <= (1 - self.top_p) * shares.sum()
            shares[ascending[:-1][is_in_tail[:-1]]] = 0
        return shares / shares.sum()

    def chooser(self) -> Chooser:
        generator = np.random.default_rng(self.seed)
        return lambda logits: generator.choice(len(logits), p=self.shares(logits))
