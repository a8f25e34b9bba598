"""What keeps a forked child from waiting for a thread that only its parent has."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_LONGEST_WAIT_SECONDS = 30
"""The compile may itself be waiting for the thread that forks."""

COMPILING = threading.RLock()
"""Held while compiling a PyTorch model, since tracing patches PyTorch's global state."""


def at_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def _release() -> None:
    with suppress(RuntimeError):  # The wait ran out.
        COMPILING.release()


def _release_in_child() -> None:
    try:
        COMPILING.release()
    except RuntimeError:
        COMPILING._at_fork_reinit()  # pyright: ignore[reportAttributeAccessIssue]


# A fork waits for a compile to end, so that the child gets neither its locks nor its patches.
at_fork(
    before=lambda: COMPILING.acquire(timeout=_LONGEST_WAIT_SECONDS),
    after_in_parent=_release,
    after_in_child=_release_in_child,
)

_LOCKS = weakref.WeakSet[Any]()


def new_lock() -> Any:
    """A re-entrant lock that is free in a forked child, whichever thread of the parent held it."""
    _LOCKS.add(lock := threading.RLock())
    return lock


at_fork(after_in_child=lambda: [lock._at_fork_reinit() for lock in _LOCKS])
