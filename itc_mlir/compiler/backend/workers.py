"""Processes that help to build kernels. The caller does whatever they have not begun or fail at."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from itc_mlir.runtime.threads import thread_count
from itc_mlir.support.forking import at_fork
from itc_mlir.support.processes import WorkerProcess

_Result = TypeVar("_Result")
_MOST_WORKERS = 5
_IDLE_SECONDS = 20
_OBJECTS_BETWEEN_COLLECTIONS = 200_000

_jobs = SimpleQueue[tuple[Future[Any], Callable[[], Any]]]()
_feeders: list[threading.Thread] = []


def start_workers(count: int) -> None:
    """Have up to that many, one for each other CPU. Each takes about a second to get ready."""
    _feeders[:] = [feeder for feeder in _feeders if feeder.is_alive()]
    for _ in range(len(_feeders), min(count, thread_count(None) - 1, _MOST_WORKERS)):
        _feeders.append(threading.Thread(target=_feed, name="itc worker", daemon=True))
        _feeders[-1].start()


@contextmanager
def shared(calls: Sequence[Callable[[], _Result]]) -> Iterator[Iterator[_Result]]:
    """Offer the calls to the workers. Reading the results makes the remaining calls here."""
    jobs = [(Future[Any](), call) for call in calls]
    if any(feeder.is_alive() for feeder in _feeders):
        for job in reversed(jobs):
            _jobs.put(job)
    try:
        yield ((not future.cancel() and future.result()) or call() for future, call in jobs)
    finally:
        for future, _ in jobs:
            future.cancel()


def _feed() -> None:
    """Pass jobs to one process, until it fails or has nothing to do."""
    with suppress(Empty, BrokenExecutor), closing(WorkerProcess(quiet=True)) as process:
        process.call(_get_ready)
        while True:
            future, call = _jobs.get(timeout=_IDLE_SECONDS)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(process.call(call))
                except Exception:
                    # The caller meets the error again in its own try.
                    future.set_result(None)
                    return


def _get_ready() -> None:
    """A job taken before the imports are done would keep the caller waiting for them."""
    import_module("itc_mlir.compiler.backend.objects")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _forget_jobs() -> None:
    global _jobs
    _jobs = SimpleQueue()


at_fork(after_in_child=_forget_jobs)
