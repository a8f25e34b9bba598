"""Joins the tokens that many callers want run into steps.

It has no thread of its own. A caller waits for its logits, and whichever caller finds that a step
is due runs it for all. So each request samples, fails and is cancelled on its own thread.

Tokens are kept in lists. A step leaves the CPU's caches cold, and NumPy's calls are then slow
enough to double the time between two steps.
"""

import threading
import time
import weakref
from bisect import bisect_left
from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from itc_mlir.runtime.llm.cache import Cache, Ids, Numbers, Pages
from itc_mlir.runtime.llm.decoding import Column, Logits, Memory, Steps
from itc_mlir.support.forking import at_fork

_MOST_TOKENS = 256
"""Enough for arithmetic, and not reading the weights, to set the pace."""
_MOST_BESIDE_OTHERS = 64
"""The piece of a prompt that runs between two tokens of other answers."""
_LEAST_PROMPT = 32
"""Shorter prompts run sooner together than one after the other."""
_PATIENCE = 0.5
"""How long a step waits for the callers of the last one, as a share of that step's time."""

CANCELLED = ContextVar[threading.Event | None]("cancelled", default=None)
"""With it, another thread can end a call that waits for room or is still in its prompt."""


def require_not_cancelled() -> None:
    if (event := CANCELLED.get()) and event.is_set():
        raise CancelledError


@dataclass(eq=False)
class _Work:
    """The tokens of one call of `extend`."""

    pages: Pages
    tokens: list[list[int]]
    """Each has the fields of `Column`."""
    chosen: Numbers
    source: Pages | None
    embeddings: NDArray[np.float32] | None
    company: object
    """Works can share a step if this is equal."""
    is_prompt: bool
    """Whether it runs by itself, a piece of one sequence at a time."""
    thread: int = field(default_factory=threading.get_ident)
    done: int = 0
    logits: list[Logits] = field(default_factory=list[Logits])
    error: Exception | None = None

    @property
    def is_over(self) -> bool:
        return self.done == len(self.tokens) or self.error is not None

    def rows_until(self, stop: int) -> slice:
        """The sequences of the tokens that are yet to run before `stop`."""
        first, last = self.tokens[self.done], self.tokens[stop - 1]
        return slice(first[Column.SEQUENCE], last[Column.SEQUENCE] + 1)


_Share = tuple[_Work, int]
"""A work, and the token at which a step leaves it."""


class Scheduler:
    def __init__(self, steps: Steps, cache: Cache, rescaled_past: int | None = None) -> None:
        """Past the length `rescaled_past`, rotary scaling depends on the length of the call."""
        self.steps, self.cache, self.rescaled_past = steps, cache, rescaled_past
        self._reset()
        _LIVE.add(self)

    def _reset(self) -> None:
        self._changed, self._waiting = threading.Condition(), list[_Work]()
        self._is_running, self._ran_prompt = False, False
        self._awaited, self._deadline = weakref.WeakKeyDictionary[Pages, int](), 0.0
        """The callers of the last step, with their threads, who should soon be back."""
        self.crowd = 1
        """How many callers shared the last step."""

    def extend(
        self,
        pages: Pages,
        sequences: Numbers,
        ids: Numbers,
        positions: Numbers,
        chosen: Numbers,
        source: Pages | None = None,
        embeddings: NDArray[np.float32] | None = None,
    ) -> Logits:
        """Run tokens that are sorted by sequence, and give the logits of the `chosen` ones."""
        reach, places = int(max(positions)) + 1, pages.append(sequences)
        tokens = [
            [id_, position, row, rank, slot, reach, source.lengths.item(row) if source else 0]
            for id_, position, row, (rank, slot) in zip(
                ids, positions, sequences, places, strict=True
            )
        ]
        is_long = len(ids) >= _LEAST_PROMPT * len(pages.lengths) >= _LEAST_PROMPT * len(chosen)
        is_prompt = is_long or embeddings is not None or "batch" not in self.steps.programs
        company = source, self.rescaled_past and max(reach, self.rescaled_past)
        work = _Work(pages, tokens, chosen, source, embeddings, company, is_prompt)
        self._complete(work)
        if work.error:
            raise work.error
        return work.logits[0] if len(work.logits) == 1 else np.concatenate(work.logits)

    def leave(self, pages: Pages) -> None:
        """Free a caller's blocks, and wait for it no longer."""
        self._awaited.pop(pages, None)
        pages.close()

    def _complete(self, work: _Work) -> None:
        with self._changed:
            self._awaited.pop(work.pages, None)
            self._waiting.append(work)
            try:
                while not work.is_over:
                    require_not_cancelled()
                    if self._is_running:
                        self._changed.wait()
                    elif shares := self._next_step():
                        self._lead(shares)
                    else:
                        self._changed.wait(self._deadline - time.monotonic())
            finally:
                self._waiting.remove(work)

    def _next_step(self) -> list[_Share]:
        """Pieces of the oldest prompt take turns with the tokens of all the answers."""
        works = [work for work in self._waiting if not work.is_over]
        prompt = next((work for work in works if work.is_prompt), None)
        short = [work for work in works if not work.is_prompt]
        here = {work.thread for work in works}
        are_late = time.monotonic() < self._deadline and any(
            thread not in here for thread in [*self._awaited.values()]
        )
        if prompt and not (self._ran_prompt and (short or are_late)):
            most = _MOST_BESIDE_OTHERS if short or are_late else _MOST_TOKENS
            piece = [x[Column.SEQUENCE] for x in prompt.tokens[prompt.done : prompt.done + most]]
            return [(prompt, prompt.done + piece.count(piece[0]))]
        shares, room = list[_Share](), 0 if are_late else _MOST_TOKENS
        for work in short:
            if room and work.company == short[0].company:
                shares.append((work, stop := min(len(work.tokens), work.done + room)))
                room -= stop - work.done
        return shares

    def _lead(self, shares: list[_Share]) -> None:
        """Run a step without the lock. If it is interrupted, the others run it again."""
        self._is_running, start = True, time.monotonic()
        try:
            self._changed.release()
            results = self._run(shares)
        except Exception as error:
            for work, _ in shares:
                # Each then runs alone, so that only the one at fault fails.
                work.company, work.error = work, error if len(shares) == 1 else None
            return
        finally:
            self._changed.acquire()
            self._is_running = False
            self._changed.notify_all()
        now, self._ran_prompt = time.monotonic(), shares[0][0].is_prompt
        if not self._ran_prompt:
            self._awaited.clear()
            self.crowd = len(shares)
        for (work, stop), logits in zip(shares, results, strict=True):
            work.logits.append(logits)
            work.done = stop
            if work.is_over:
                self._awaited[work.pages] = work.thread
                self._deadline = now + _PATIENCE * (now - start)

    def _run(self, shares: list[_Share]) -> list[Logits]:
        tokens, chosen, counts, tables, rows = list[list[int]](), list[int](), [], [], 0
        for work, stop in shares:
            own = [token.copy() for token in work.tokens[work.done : stop]]
            span = work.rows_until(stop)
            for token in own:
                token[Column.SEQUENCE] += rows - span.start
            picks = work.chosen[
                bisect_left(work.chosen, work.done) : bisect_left(work.chosen, stop)
            ]
            chosen += [len(tokens) + at - work.done for at in picks]
            counts.append(len(picks))
            tables.append(work.pages.table[span])
            tokens, rows = tokens + own, rows + len(tables[-1])
        memories: list[Memory] = [(_stacked(tables), self.cache)]
        # A work with an encoder or with embeddings is alone in its step.
        (work, stop), more = shares[0], ()
        if work.source:
            memories.append((work.source.table[work.rows_until(stop)], work.source.cache))
        name = "batch" if rows > 1 or len(chosen) > 1 else "prompt" if tokens[1:] else "token"
        if work.embeddings is not None:
            name, more = "embedded", (work.embeddings[work.done : stop],)
        arrays = np.array(tokens, np.int64), np.array(chosen or [0], np.int64)
        logits, at = self.steps.run(name, *arrays, memories, *more), 0
        return [logits[at : (at := at + count)] for count in counts]


def _stacked(tables: list[Ids]) -> Ids:
    if len(tables) == 1:
        return tables[0]
    stacked, row = np.zeros((sum(map(len, tables)), max(x.shape[1] for x in tables)), np.int64), 0
    for table in tables:
        stacked[row : (row := row + len(table)), : table.shape[1]] = table
    return stacked


_LIVE = weakref.WeakSet[Scheduler]()
at_fork(after_in_child=lambda: [scheduler._reset() for scheduler in _LIVE])
