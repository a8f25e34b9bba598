"""Keeps NumPy from collapsing on a busy machine.

BLAS's threads spin while they wait for each other, so when one of them has no core, a product that
takes microseconds takes a whole time slice. BLAS therefore gets one thread, and work is shared out
in larger pieces, among threads that sleep when they wait.
"""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock
from typing import Any

from itc_mlir.runtime.threads import thread_count

_MOST_WORKERS = 8
"""More would only wait for the GIL, each with a layer's temporaries in memory."""

_lock, _limit, _holders = Lock(), ExitStack(), 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so it lasts until the last thread inside has left."""
    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(_blas().limit(limits=1))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()


@contextmanager
def numpy_pool(threads: int | None = None) -> Iterator[Executor]:
    with one_blas_thread(), ThreadPoolExecutor(min(thread_count(threads), _MOST_WORKERS)) as pool:
        yield pool


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
