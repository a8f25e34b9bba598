"""A helper process that makes pickled calls, one at a time.

It is a plain subprocess, so it runs none of the user's script, and can be started from a notebook
or from a daemon such as a Dask worker, which `multiprocessing` forbids.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from typing import IO, TypeVar, cast

_Result = TypeVar("_Result")
_SERVE = "import sys; from itc_mlir.support.processes import serve; serve(int(sys.argv[1]))"


class WorkerProcess:
    """Starting it and calling it raise BrokenExecutor if there is no living process."""

    def __init__(self, quiet: bool = False) -> None:
        # A frozen application's executable is the application, and not Python.
        if not sys.executable or hasattr(sys, "frozen"):
            raise BrokenExecutor("there is no Python to start")
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL if quiet else None,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                # Ctrl-C is for the caller to handle.
                start_new_session=True,
            )
        except OSError as error:
            raise BrokenExecutor(f"the process cannot start: {error}") from error
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Give what the function returns in the process, or raise what it raises."""
        try:
            _send(function, self._requests)
            result, error = pickle.load(self._replies)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as cause:
            raise BrokenExecutor("the process died") from cause
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """End the process at once. Any thread may, and a call in progress then fails."""
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._requests.close()
        self._replies.close()


def serve(parent: int) -> None:
    """A worker's life."""
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    # What a call prints must not mix with the replies.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with suppress(EOFError, BrokenPipeError):
        while True:
            _send(_outcome(pickle.load(sys.stdin.buffer)), replies)


def _outcome(function: Callable[[], object]) -> tuple[object, Exception | None]:
    try:
        return function(), None
    except Exception as error:
        return None, error


def _exit_with(parent: int) -> None:
    """A call that hangs would never find its pipe closed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _send(message: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()
