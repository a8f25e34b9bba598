"""What runs on a Dask worker. Only this file needs `distributed` as it is imported."""

import threading
from operator import methodcaller
from typing import Any

from distributed import Worker, WorkerPlugin, get_worker

from itc_mlir.analysis.tuning.bench import Bench


class BenchPlugin(WorkerPlugin):
    def __init__(self, bench: Bench) -> None:
        self.bench = bench

    def setup(self, worker: Worker) -> None:
        self.turn = threading.Lock()


def run_on_worker(plugin_name: str, call: methodcaller) -> Any:
    plugin: Any = get_worker().plugins[plugin_name]
    # Two candidates on one worker would spoil each other's timings.
    with plugin.turn:
        return call(plugin.bench)
