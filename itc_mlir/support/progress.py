"""Says on stderr what a long wait is for, in one line that goes when the wait ends.

Off a terminal, each stage of a long wait gets a line of its own instead.

The line is drawn here because rich's live displays replace `sys.stderr` as they start, which a
timer's thread cannot do while the tracer is redirecting it too.
"""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TextIO

from itc_mlir.support.forking import at_fork

_PATIENCE, _LOG_PATIENCE = 0.5, 2.0
_REDRAW_SECONDS = 0.1


@dataclass(eq=False)
class _Step:
    doing: str
    total: int | None
    done: int = 0

    def advance(self) -> None:
        self.done += 1

    def __str__(self) -> str:
        return f"{self.doing} {self.done}/{self.total}" if self.total else self.doing


class _Display:
    """Shows the newest step that is open in any thread."""

    def __init__(self) -> None:
        self._lock, self._steps = threading.RLock(), list[_Step]()
        self._stream: TextIO = sys.stderr
        self._ended, self._width = threading.Event(), 0

    def open(self, step: _Step) -> None:
        with self._lock:
            if not self._steps:
                self._stream, self._ended = sys.stderr, threading.Event()
                watch = self._ended, time.monotonic(), _is_live(self._stream)
                threading.Thread(target=self._watch, args=watch, daemon=True).start()
            self._steps.append(step)

    def close(self, step: _Step) -> None:
        with self._lock:
            self._steps = [other for other in self._steps if other is not step]
            if not self._steps:
                self._ended.set()
                self._draw("")

    def say(self, text: str) -> None:
        with self._lock:
            self._draw("")
            print(text, file=sys.stderr)

    def _watch(self, ended: threading.Event, start: float, is_live: bool) -> None:
        pause, logged = _PATIENCE if is_live else _LOG_PATIENCE, set[str]()
        while not ended.wait(pause):
            with self._lock:
                if ended.is_set():
                    return
                step, pause = self._steps[-1], _REDRAW_SECONDS
                if is_live:
                    line = f"{step}... {time.monotonic() - start:.1f} s"
                    self._draw(line[: shutil.get_terminal_size().columns - 1])
                elif step.doing not in logged:
                    logged.update(one.doing for one in self._steps)
                    self._write(f"itc: {step.doing}...\n")

    def _draw(self, line: str) -> None:
        """Notebooks know the carriage return, but not a terminal's other codes."""
        if line or self._width:
            self._write(f"\r{line:{self._width}}\r")
        self._width = len(line)

    def _write(self, text: str) -> None:
        with suppress(AttributeError, OSError, ValueError):
            self._stream.write(text)
            self._stream.flush()


def _is_live(stream: TextIO) -> bool:
    try:
        return type(stream).__module__.startswith("ipykernel") or stream.isatty()
    except (AttributeError, ValueError):
        return False


_display = _Display()
at_fork(after_in_child=_display.__init__)


@contextmanager
def progress(doing: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show `doing` while the block runs. Call what it gives after each of `total` steps."""
    step = _Step(doing, total)
    _display.open(step)
    try:
        yield step.advance
    finally:
        _display.close(step)


def say(text: str) -> None:
    """Print a line that stays, on stderr."""
    _display.say(text)
