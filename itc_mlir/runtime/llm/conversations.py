"""Single sequences that share a bounded cache, and run only the tokens that it does not hold."""

import hashlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from itc_mlir.runtime.llm.cache import BLOCK, Ids, Pages, blocks_for
from itc_mlir.runtime.llm.decoding import Logits
from itc_mlir.runtime.llm.scheduler import Scheduler, require_not_cancelled
from itc_mlir.support.forking import at_fork

Guess = Callable[[Ids], Ids]
"""From a sequence, the ids that may follow it."""

_MOST_IDLE_SECONDS = 1.0
"""A sequence that has been left so long gives its room to one that waits."""
_POLL_SECONDS = 0.005
"""Nothing wakes those who wait for room, since it may be the garbage collector that makes it."""
_LARGEST_GUESSING_CROWD = 4
"""A larger batch is bound by arithmetic, so a wrong guess costs as much as a right one saves."""


class Conversations:
    """A sequence starts only when there is room for all of it, so that none has to stop midway."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self._admitted = scheduler, set["Conversation"]()
        self._reset()
        _LIVE.add(self)

    def _reset(self) -> None:
        self.lock, self._line = threading.Lock(), deque["Conversation"]()
        for conversation in self._admitted:
            conversation.idle_since = 0

    @property
    def held(self) -> int:
        return self.scheduler.cache.held * BLOCK

    @contextmanager
    def open(self, length: int) -> Iterator["Conversation"]:
        """For a sequence of at most that length."""
        conversation = Conversation(self, length)
        try:
            yield conversation
        finally:
            self.dismiss(conversation)

    def admit(self, new: "Conversation") -> Pages:
        """Wait for its turn, and for room."""
        self._line.append(new)
        try:
            while True:
                with self.lock:
                    if self._line[0] is new and self._make_room(new.blocks):
                        self._admitted.add(new)
                        return Pages(self.scheduler.cache, 1)
                require_not_cancelled()
                time.sleep(_POLL_SECONDS)
        finally:
            self._line.remove(new)

    def dismiss(self, conversation: "Conversation") -> None:
        pages, conversation.pages = conversation.pages, None
        if pages:
            self.scheduler.leave(pages)
        self._admitted.discard(conversation)

    def _make_room(self, blocks: int) -> bool:
        """One that loses its room runs its tokens again when it goes on, with the same result."""
        admitted, now = self._admitted.copy(), time.monotonic()
        lacking = sum(one.blocks for one in admitted) + blocks - self.scheduler.cache.blocks
        for one in admitted:
            if lacking > 0 and one.idle_since is not None:
                is_ours = one.thread == threading.get_ident()
                if is_ours or now - one.idle_since > _MOST_IDLE_SECONDS:
                    self.dismiss(one)
                    lacking -= one.blocks
        return lacking <= 0


class Conversation:
    """One sequence. Each call of `predict` has the ids of the last, and one more."""

    def __init__(self, others: Conversations, length: int) -> None:
        self._others, self._scheduler, self._length = others, others.scheduler, length
        self.blocks, self.thread = blocks_for(length), 0
        self.pages: Pages | None = None
        self.idle_since: float | None = None
        self._names, self._prompt_length = list[bytes](), 0
        self._ahead = deque[tuple[int, Logits]]()
        """The ids that were guessed, each with the logits that follow it."""

    def predict(self, ids: Ids, guess: Guess | None = None) -> Logits:
        """The logits of the next token. Guessed ids run too, and save a step each if right."""
        if self._ahead and self._ahead[0][0] == ids[-1]:
            return self._ahead.popleft()[1]
        with self._others.lock:
            self.idle_since, self.thread = None, threading.get_ident()
        try:
            if (pages := self.pages) is None:
                pages, guess = self._start(ids), None
            elif self._ahead:
                pages.take_back(len(self._ahead))
            guessed = self._guessed(ids, guess)
            logits = self._run(pages, ids, guessed)
            self._ahead = deque((token, logits[n]) for n, token in enumerate(guessed, 1))
            while (len(self._names) + 1) * BLOCK <= self._shareable(len(ids)):
                self._names.append(self._next_name(ids))
                pages.cache.name(pages.blocks[len(self._names) - 1], self._names[-1])
            return logits[0]
        finally:
            self.idle_since = time.monotonic()

    def _start(self, ids: Ids) -> Pages:
        pages = self.pages = self._others.admit(self)
        self._names, self._prompt_length = [], self._prompt_length or len(ids)
        # The last id must run anyway, for its logits.
        while (len(self._names) + 1) * BLOCK <= self._shareable(len(ids) - 1):
            if (block := pages.cache.share(name := self._next_name(ids))) is None:
                break
            self._names.append(name)
            pages.blocks.append(block)
        pages.append([0] * len(pages.blocks) * BLOCK)
        if limit := self._scheduler.rescaled_past:
            # Keys past the limit depend on the step that made them, so those steps are repeated.
            for length in range(max(limit, self._prompt_length), len(ids)):
                if length > pages.lengths[0]:
                    self._run(pages, ids[:length], [])
        return pages

    def _run(self, pages: Pages, ids: Ids, guessed: list[int]) -> Logits:
        """The logits after the ids, and after each guess."""
        new = ids[(known := pages.lengths.item()) :].tolist() + guessed
        positions, chosen = range(known, known + len(new)), range(len(new))[-1 - len(guessed) :]
        return self._scheduler.extend(pages, [0] * len(new), new, positions, chosen)

    def _guessed(self, ids: Ids, guess: Guess | None) -> list[int]:
        scheduler = self._scheduler
        room = min(self._length, scheduler.rescaled_past or self._length) - len(ids)
        is_cheap = (
            "batch" in scheduler.steps.programs and scheduler.crowd <= _LARGEST_GUESSING_CROWD
        )
        return guess(ids).tolist()[:room] if guess and is_cheap and room > 0 else []

    def _shareable(self, length: int) -> int:
        """How many of the first tokens have keys that depend on the ids alone."""
        if (limit := self._scheduler.rescaled_past) is None:
            return length
        return min(length, limit) if self._prompt_length <= limit else 0

    def _next_name(self, ids: Ids) -> bytes:
        start, before = len(self._names) * BLOCK, b"".join(self._names[-1:])
        return hashlib.blake2b(before + ids[start : start + BLOCK].tobytes()).digest()


_LIVE = weakref.WeakSet[Conversations]()
at_fork(after_in_child=lambda: [conversations._reset() for conversations in _LIVE])
