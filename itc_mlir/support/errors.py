"""The errors that ITC raises for whatever a user can get wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class ItcError(Exception):
    """The base of every error that ITC reports. Its message names the cause and the place."""


class UnsupportedError(ItcError):
    """The model, op or target is valid, but ITC cannot compile it."""


class StateError(UnsupportedError):
    """A model that keeps state or writes to its inputs, where a pure function is needed."""


class InputError(ItcError):
    """An argument, option or input tensor is not what was expected."""


class FormatError(ItcError):
    """A file cannot be read or written, or the IR does not verify."""


class PassError(FormatError):
    """A pass raised an exception, whose traceback is `trace`, or left the IR invalid."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.trace = trace


class ExecutionError(ItcError):
    """A run-time check failed, such as an index out of range."""


class OutOfRoom(ExecutionError):
    """A size from the data has outgrown its room. That has been raised, so a new run may pass."""


class MismatchError(ItcError):
    """The compiled model disagrees with eager PyTorch, ONNX Runtime or the interpreter."""


class MissedTargetError(ItcError):
    """Tuning found no recipe that meets its target. `recipe` is the most accurate that it found."""

    def __init__(self, message: str, recipe: Any = None) -> None:
        super().__init__(message)
        self.recipe = recipe


def summary(error: BaseException) -> str:
    """The first line of an exception. PyTorch's run on for pages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def as_refusal(but: Any = ()) -> Iterator[None]:
    """For a compile that PyTorch can stand in for: whatever stops it is an UnsupportedError."""
    try:
        yield
    except (UnsupportedError, Warning):
        raise
    except Exception as error:
        if isinstance(error, but):
            raise
        reason = error if isinstance(error, ItcError) else f"ITC failed with {error!r:.200}"
        raise UnsupportedError(str(reason)) from error


class FallbackWarning(UserWarning):
    """Some of a model runs in PyTorch and not in ITC."""
