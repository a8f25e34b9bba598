"""Show how compile time and memory grow with the number of operations in the graph."""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

import itc_mlir as itc

_WIDTH = 32
_OPS_PER_BLOCK = 5


class Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.expand, self.project = nn.Linear(_WIDTH, hidden), nn.Linear(hidden, _WIDTH)
        self.norm = nn.LayerNorm(_WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(x + self.project(self.expand(x).relu()))


def _compile_chain(ops: int) -> None:
    # Widths vary as in a real network, where some kernels repeat and some do not.
    blocks = (Block(hidden=8 * (1 + index % 8)) for index in range(ops // _OPS_PER_BLOCK))
    itc.compile(nn.Sequential(*blocks).eval(), (torch.randn(4, _WIDTH),))


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(ops: int) -> tuple[float, float]:
    """CPU seconds and megabytes, beyond what the first compile of any model takes."""
    torch.manual_seed(0)
    _compile_chain(_OPS_PER_BLOCK)
    memory, start = _peak_megabytes(), time.process_time()
    _compile_chain(ops)
    return time.process_time() - start, _peak_megabytes() - memory


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.scaling", description=__doc__)
    parser.add_argument("ops", nargs="*", type=int, default=[500, 5000])
    sizes = parser.parse_args().ops
    print(f"{'ops':>8}{'CPU s':>10}{'ms per op':>12}{'MB':>8}{'kB per op':>12}")
    # A peak never falls, so each size gets a new process.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for ops, (seconds, mb) in zip(sizes, pool.map(measure, sizes), strict=True):
            print(
                f"{ops:8}{seconds:10.1f}{1e3 * seconds / ops:12.2f}{mb:8.0f}{1e3 * mb / ops:12.1f}"
            )


if __name__ == "__main__":
    main()
