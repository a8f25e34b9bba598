"""What it costs to get from a PyTorch model to its first result. Each figure has a new process."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from tools.benchmark.first_result import GIGABYTE_MODELS

PARTS = ("compile", "busy", "memory", "generate")
DEFAULT_WORKLOADS = ("resnet50", "minilm")

Figures = dict[str, float]


@dataclass(frozen=True)
class Startup:
    workloads: Sequence[str]
    precisions: Sequence[str]
    with_openvino: bool
    threads: int
    rounds: int

    def measure(self, parts: Sequence[str], show: Callable[[str], None]) -> dict[str, Figures]:
        """The rows of the table, by name. The rounds take turns, so noise falls on all alike."""
        rows = {name: row for part in parts for name, row in self._rows(part)}
        rounds = {name: list[Figures]() for name in rows}
        for number in range(1, self.rounds + 1):
            for name, row in rows.items():
                show(f"Starting {name}, round {number} of {self.rounds}")
                rounds[name].append(row())
        return {
            name: {key: median(figures[key] for figures in taken) for key in taken[0]}
            for name, taken in rounds.items()
        }

    def _rows(self, part: str) -> Iterator[tuple[str, Callable[[], Figures]]]:
        if part == "generate":
            yield "SmolLM2-135M, first token", partial(self._cold_and_warm, "generate")
        elif part == "memory":
            for name in GIGABYTE_MODELS:
                yield f"{name} of 1 GB, GB added", partial(self._cold_and_warm, "memory", name)
        else:
            suffix, busy = (", 2 busy processes", 2) if part == "busy" else ("", 0)
            for name in self.workloads:
                for precision in self.precisions:
                    yield f"{name} {precision}{suffix}", partial(self._race, name, precision, busy)

    def _race(self, workload: str, precision: str, busy: int) -> Figures:
        cell = "compile", workload, precision
        with _busy_processes(busy):
            peer = {"openvino": self._figure(*cell, "openvino")} if self.with_openvino else {}
            return peer | self._cold_and_warm(*cell, "itc")

    def _cold_and_warm(self, *cell: str) -> Figures:
        with tempfile.TemporaryDirectory() as cache:
            return {key: self._figure(*cell, ITC_CACHE_DIR=cache) for key in ("empty", "warm")}

    def _figure(self, *cell: str, **variables: str) -> float:
        command = [sys.executable, "-m", "tools.benchmark.first_result", f"-t{self.threads}", *cell]
        root, environment = Path(__file__).parents[2], os.environ | variables
        # Without their bytecode, the engines would be parsed again in each process.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
        return float(done.stdout.split()[-1])


@contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    # They also end by themselves if this process is killed.
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        yield
