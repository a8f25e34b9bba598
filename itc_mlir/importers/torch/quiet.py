"""Hides what one thread logs, warns and prints to standard error. Other threads go on as before."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any


@contextmanager
def quiet() -> Iterator[None]:
    silencer = _Silencer(sys.stderr)
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    with ExitStack() as stack:
        for handler in handlers:
            handler.addFilter(silencer)
            stack.callback(handler.removeFilter, silencer)
        stack.enter_context(warnings.catch_warnings())
        warnings.filters.insert(0, ("ignore", silencer, Warning, None, 0))  # pyright: ignore
        stack.enter_context(redirect_stderr(silencer))  # pyright: ignore[reportArgumentType]
        stack.callback(silencer.retire)
        yield


class _Silencer:
    """It serves as a filter of logging, a pattern of warnings, and a stream."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def retire(self) -> None:
        """A handler that was made in the meantime keeps it as its stream."""
        self._thread = None

    def match(self, _: object) -> bool:
        return threading.get_ident() == self._thread

    def filter(self, record: logging.LogRecord) -> bool:
        return not self.match(record)

    def write(self, text: str) -> int:
        return len(text) if self.match(text) else self._stream.write(text)
