"""Prints a language model's answer as it comes, and then its speed."""

import sys
import time


class PrintedAnswer:
    def __init__(self, prompt_tokens: int) -> None:
        self.text, self._prompt_tokens, self._times = "", prompt_tokens, [time.perf_counter()]

    def count_token(self, made_at: float | None = None) -> None:
        self._times.append(made_at or time.perf_counter())

    def show(self, piece: str) -> None:
        self.text += piece
        print(piece, end="", flush=True)

    def finish(self) -> None:
        print(flush=True)
        if count := len(self._times) - 1:
            start, first, last = self._times[0], self._times[1], self._times[-1]
            report = f"itc: {self._prompt_tokens} prompt tokens in {(first - start) * 1e3:.0f} ms"
            rate = f" at {(count - 1) / (last - first):.1f} tokens/s" if count > 1 else ""
            print(f"{report}; {count} new{rate}", file=sys.stderr)
