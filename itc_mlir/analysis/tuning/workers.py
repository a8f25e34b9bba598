"""Where candidates are measured: in a process of this machine, or on a Dask cluster."""

import contextlib
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

from itc_mlir.analysis.tuning.bench import Bench
from itc_mlir.support.errors import ExecutionError, InputError, ItcError
from itc_mlir.support.processes import WorkerProcess

_CONNECT_SECONDS = 10
_WAIT_FOR_WORKERS_SECONDS = 120


@dataclass(frozen=True)
class Failure:
    reason: str
    is_timeout: bool = False


class Workers(ABC):
    width = 1
    """How many calls can run at once."""

    def run(self, calls: Sequence[methodcaller], timeout: float) -> list[Any]:
        """Call the bench's methods, at most `width` of them. Each gives its result or a Failure."""
        futures = list(map(self._submit, calls))
        late = wait(futures, timeout).not_done
        errors = [None if future in late else _error_of(future) for future in futures]
        if late or any(isinstance(error, BrokenExecutor) for error in errors):
            self._abandon(list(late))
        overdue = Failure(f"it gave no result in {timeout:.3g} s", is_timeout=True)
        return [
            overdue if future in late else _failure(error) if error else future.result()
            for future, error in zip(futures, errors, strict=True)
        ]

    @abstractmethod
    def _submit(self, call: methodcaller) -> Future[Any]: ...

    @abstractmethod
    def _abandon(self, futures: Sequence[Future[Any]]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


def _error_of(future: Future[Any]) -> BaseException | None:
    return ExecutionError("it was cancelled") if future.cancelled() else future.exception()


def _failure(error: BaseException) -> Failure:
    if isinstance(error, BrokenExecutor):
        return Failure("its process died")
    return Failure(str(error) if isinstance(error, ItcError) else repr(error))


class LocalWorker(Workers):
    """One process, so that timings have the cores to themselves and a hung one can be ended."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._process: WorkerProcess | None = None
        self._waiter = ThreadPoolExecutor(1)

    def _submit(self, call: methodcaller) -> Future[Any]:
        if self._process is None:
            try:
                self._process = WorkerProcess()
                self._process.call(partial(_install, self._bench))
            except BrokenExecutor as error:
                raise ExecutionError("the process that measures candidates cannot start") from error
        return self._waiter.submit(self._process.call, partial(_run_locally, call))

    def _abandon(self, futures: Sequence[Future[Any]]) -> None:
        if self._process is not None:
            self._process.close()
        self._process = None

    def close(self) -> None:
        self._abandon([])
        self._waiter.shutdown()


_local_bench: Bench


def _install(bench: Bench) -> None:
    global _local_bench
    _local_bench = bench


def _run_locally(call: methodcaller) -> Any:
    return call(_local_bench)


class DaskWorkers(Workers):
    """The bench travels as a worker plugin, which the scheduler also gives to late joiners."""

    def __init__(self, bench: Bench, client: Any) -> None:
        from itc_mlir.analysis.tuning.dask_plugin import BenchPlugin, run_on_worker

        self._client, self._name, self._task = client, f"itc-{uuid.uuid4().hex}", run_on_worker
        try:
            client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS_SECONDS)
            client.register_plugin(BenchPlugin(bench), name=self._name)
        except Exception as error:
            raise ExecutionError(f"the Dask workers cannot take the model: {error!r}") from error
        self._executor: Executor = client.get_executor(pure=False)

    @property
    def width(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return max(1, len(self._client.nthreads()))

    def _submit(self, call: methodcaller) -> Future[Any]:
        return self._executor.submit(self._task, self._name, call)

    def _abandon(self, futures: Sequence[Future[Any]]) -> None:
        for future in futures:
            future.cancel()

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        with contextlib.suppress(OSError):  # The scheduler has gone, and the plugin with it.
            self._client.unregister_worker_plugin(self._name)


def dask_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("a scheduler needs Dask: install ITC with its `dask` extra") from error
    if not isinstance(address, str) or not address:
        raise InputError(f"scheduler must be an address such as tcp://host:8786, not {address!r}")
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the Dask scheduler at {address}: {error}") from error
