"""Prints a language model's answer as it comes, up to a stop text."""

import sys
import time
from collections.abc import Sequence
from typing import Any


class Answer:
    def __init__(self, tokenizer: Any, prompt_tokens: int, stops: Sequence[str]) -> None:
        self.text, self._tokenizer, self._stops = "", tokenizer, stops
        self._prompt_tokens, self._tokens, self._shown = prompt_tokens, list[int](), 0
        self._times = [time.perf_counter()]

    def ends_with(self, token: int, made_at: float | None = None) -> bool:
        """Add the token, by default made just now, and tell whether the text has reached a stop."""
        self._times.append(made_at or time.perf_counter())
        self._tokens.append(token)
        text = self._tokenizer.decode(self._tokens, skip_special_tokens=True)
        ends = [text.index(stop) for stop in self._stops if stop in text]
        self.text = text[: min(ends, default=None)]
        # The end may yet turn out to be the start of a stop, or half of a character.
        held = max(map(len, self._stops), default=1) - 1
        self._show(len(self.text.rstrip("\ufffd")) - held)
        return bool(ends)

    def finish(self) -> None:
        self._show(len(self.text))
        print(flush=True)
        if count := len(self._tokens):
            start, first, last = self._times[0], self._times[1], self._times[-1]
            report = f"itc: {self._prompt_tokens} prompt tokens in {(first - start) * 1e3:.0f} ms"
            rate = f" at {(count - 1) / (last - first):.1f} tokens/s" if count > 1 else ""
            print(f"{report}; {count} new{rate}", file=sys.stderr)

    def _show(self, end: int) -> None:
        if end > self._shown:
            print(self.text[self._shown : end], end="", flush=True)
            self._shown = end
