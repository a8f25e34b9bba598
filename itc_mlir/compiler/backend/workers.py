"""Processes that help to build kernels. The caller does whatever they have not begun or fail at.

They are plain subprocesses, so they run none of the user's script, and can be started from a
notebook or from a daemon such as a Dask worker, which `multiprocessing` forbids.
"""

import gc
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import IO, Any, TypeVar, cast

from itc_mlir.runtime.threads import thread_count
from itc_mlir.support.forking import at_fork

_Result = TypeVar("_Result")
_MOST_WORKERS = 5
_IDLE_SECONDS = 20
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_SERVE = "from itc_mlir.compiler.backend import objects, workers; workers.serve()"

_jobs = SimpleQueue[tuple[Future[Any], Callable[[], Any]]]()
_feeders: list[threading.Thread] = []


def start_workers(count: int) -> None:
    """Have up to that many, one for each other CPU. Each takes about a second to get ready."""
    _feeders[:] = [feeder for feeder in _feeders if feeder.is_alive()]
    # A frozen application's executable is the application, and not Python.
    if sys.executable and not hasattr(sys, "frozen"):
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
    with (
        suppress(Empty, EOFError, OSError, pickle.PickleError),
        subprocess.Popen(
            [sys.executable, "-P", "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,
        ) as process,
    ):
        requests, replies = cast(list[IO[bytes]], [process.stdin, process.stdout])
        try:
            pickle.load(replies)
            while True:
                future, call = _jobs.get(timeout=_IDLE_SECONDS)
                if future.set_running_or_notify_cancel():
                    reply = None
                    try:
                        _send(call, requests)
                        reply = pickle.load(replies)
                    finally:
                        future.set_result(reply)
        finally:
            process.kill()


def serve() -> None:
    """A worker's life. An error ends it, and the caller meets that error again in its own try."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    _send("ready", sys.stdout.buffer)
    while True:
        _send(pickle.load(sys.stdin.buffer)(), sys.stdout.buffer)


def _send(message: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _forget_jobs() -> None:
    global _jobs
    _jobs = SimpleQueue()


at_fork(after_in_child=_forget_jobs)
