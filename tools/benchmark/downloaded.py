"""Race ONNX Runtime on files as people download them. Each compiles once, with default settings."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import onnxruntime

import itc_mlir as itc
from itc_mlir.support.metrics import sqnr
from itc_mlir.support.timing import median_latencies
from tools.onnx_files import FILES, Feed

Run = Callable[[Feed], list[Any]]


def runners(path: Path, threads: int) -> dict[str, Run]:
    fast, options = (
        itc.compile(itc.import_onnx(path), threads=threads),
        onnxruntime.SessionOptions(),
    )
    options.intra_op_num_threads, options.log_severity_level = threads, 3

    def ours(feed: Feed) -> list[Any]:
        results = fast(**feed)
        return [*results] if isinstance(results, tuple) else [results]

    return {"itc": ours, "ort": partial(onnxruntime.InferenceSession(path, options).run, None)}


def results_of(run: Run, feed: Feed, steps: int) -> list[Any]:
    """A decoder's presents become its pasts. Its tokens are given, so that all engines agree."""
    results = run(feed)
    for token in range(steps):
        results = run(dict(zip(feed, [np.int64([[1000 + token]]), *results[1:]], strict=True)))
    return results


def agreement(expected: list[Any], got: list[Any]) -> float:
    """The SQNR of the worst result."""
    pairs = zip(expected, got, strict=True)
    return min(sqnr(a, b) if a.shape == b.shape else -np.inf for a, b in pairs)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark.downloaded", description=__doc__)
    parser.add_argument("-m", "--models", nargs="+", choices=FILES, default=[*FILES])
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument(
        "--folder", type=Path, default=Path("build/onnx"), help="for exported files"
    )
    options, speedups = parser.parse_args(), list[float]()
    options.folder.mkdir(parents=True, exist_ok=True)
    print(
        "| File | Compile, s | ITC, ms | ONNX Runtime, ms | Speedup | Least SQNR, dB |\n"
        + "|---" * 6
        + "|"
    )
    for name in options.models:
        file, path = FILES[name], options.folder / f"{name}.onnx"
        path, start = path if path.exists() else file.make(path), time.perf_counter()
        engines, wait = runners(path, options.threads), time.perf_counter() - start
        times, decibels = list[dict[str, float]](), list[float]()
        for feed in file.feeds():
            calls = {x: partial(results_of, run, feed, file.steps) for x, run in engines.items()}
            decibels.append(agreement(calls["ort"](), calls["itc"]()))
            times.append(median_latencies(calls, 0.6, rounds=2))
        speedups.append(geometric_mean(one["ort"] / one["itc"] for one in times))
        cells = (", ".join(f"{1e3 * one[engine]:.1f}" for one in times) for engine in engines)
        print(
            f"| {name} | {wait:.0f} | {' | '.join(cells)} | **{speedups[-1]:.2f}** |",
            f"{min(decibels):.0f} |",
            flush=True,
        )
    print(f"\nGeometric mean: {geometric_mean(speedups):.2f}")


if __name__ == "__main__":
    main()
