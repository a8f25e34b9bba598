"""Runs the texts of requests that arrive together as one batch, off the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import numpy as np
from tokenizers import Encoding

from itc_mlir.runtime.pipelines.encoders import Encoder, Results

_MOST_TEXTS = 64
"""In a batch. A larger request goes in turns, so others pass it, and it can stop midway."""
_E = TypeVar("_E", bound=Encoder)
_Job = tuple[Callable[[Any], list[Encoding]], Sequence[Any], asyncio.Future[tuple[Results, int]]]


class Batcher(Generic[_E]):
    """A batch is whatever came while the last one ran, so no request waits for it to fill."""

    def __init__(self, model: _E) -> None:
        self.model, self._waiting = model, deque[_Job]()
        self._thread, self._draining = ThreadPoolExecutor(1), None

    async def run(
        self, tokenize: Callable[[Any], list[Encoding]], items: Sequence[Any]
    ) -> tuple[Results, int]:
        """The results, and the number of tokens."""
        parts = list[tuple[Results, int]]()
        for start in range(0, len(items), _MOST_TEXTS):
            future = asyncio.get_running_loop().create_future()
            self._waiting.append((tokenize, items[start : start + _MOST_TEXTS], future))
            if self._draining is None or self._draining.done():
                self._draining = asyncio.ensure_future(self._drain())
            parts.append(await future)
        return np.concatenate([results for results, _ in parts]), sum(count for _, count in parts)

    async def _drain(self) -> None:
        while self._waiting:
            jobs = list[_Job]()
            while self._waiting and sum(len(items) for _, items, _ in jobs) < _MOST_TEXTS:
                jobs += [job] if not (job := self._waiting.popleft())[2].cancelled() else []
            outcomes = await asyncio.wrap_future(self._thread.submit(self._outcomes, jobs))
            for (_, _, future), outcome in zip(jobs, outcomes, strict=True):
                if future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)

    def _outcomes(self, jobs: list[_Job]) -> list[tuple[Results, int] | Exception]:
        try:
            encoded = [tokenize(items) for tokenize, items, _ in jobs]
            results, at = self.model.run([one for own in encoded for one in own]), 0
        except Exception as error:
            # Each then runs alone, so that only the one at fault fails.
            return [error] if len(jobs) == 1 else [self._outcomes([job])[0] for job in jobs]
        return [(results[at : (at := at + len(own))], sum(map(len, own))) for own in encoded]
