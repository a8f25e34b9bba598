"""Measures itc.tune and itc.compare on ResNet-50 and MiniLM, against what the docs promise.

python -m tools.check_tuning [resnet50] [minilm] [memory]
"""

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import itc_mlir as itc
from itc_mlir.support.metrics import mean_cosine, sqnr
from itc_mlir.support.timing import median_latencies
from tools.workloads import WORKLOADS, Inputs

Score = Callable[[Tensor, Tensor, Inputs], float]
Figure = tuple[str, float, str, float]
"""A name, its value, and `>=` or `<=` with the bound."""

_THREADS = 2


def plain_sqnr(expected: Tensor, got: Tensor, inputs: Inputs) -> float:
    return sqnr(expected.numpy(), got.numpy())


def pooled_cosine(expected: Tensor, got: Tensor, inputs: Inputs) -> float:
    mask = inputs[1][..., None]
    return mean_cosine((expected * mask).sum(1).numpy(), (got * mask).sum(1).numpy())


def check_resnet50(budget: dict[str, float]) -> Iterator[Figure]:
    seconds, score, speedup, drift = _tuned("resnet50", plain_sqnr, min_sqnr=35, **budget)
    yield "seconds to tune", seconds, "<=", 300
    yield "SQNR on unseen crops", score, ">=", 34
    yield "speed over fp32", speedup, ">=", 2
    yield "change of SQNR in a new process", drift, "<=", 1e-6


def check_minilm(budget: dict[str, float]) -> Iterator[Figure]:
    goal = {"metric": pooled_cosine, "min_metric": 0.9995}
    seconds, score, speedup, drift = _tuned("minilm", pooled_cosine, **goal, **budget)
    yield "seconds to tune", seconds, "<=", 300
    yield "mean cosine on unseen sentences", score, ">=", 0.9995
    yield "speed over fp32", speedup, ">=", 1
    yield "change of cosine in a new process", drift, "<=", 1e-9


def check_memory(budget: dict[str, float]) -> Iterator[Figure]:
    for samples in (64, 640):
        gigabytes = _in_a_new_process(_gigabytes_to_compare, samples)
        yield f"GB to compare ResNet-50 on {samples} samples", gigabytes, "<=", 2


def _tuned(name: str, score: Score, **options: Any) -> tuple[float, float, float, float]:
    workload = WORKLOADS[name]
    model, example, data = workload.model(), workload.example(), workload.calibration()
    start = time.perf_counter()
    recipe = itc.tune(model, example, calibration=data, threads=_THREADS, **options)
    seconds = time.perf_counter() - start
    for rule in recipe.rules:
        print(rule)
    tuned, here = _evaluated(name, recipe, score)
    engines = {"fp32": itc.compile(model, example, threads=_THREADS), "tuned": tuned}
    latency = median_latencies({key: partial(one, *example) for key, one in engines.items()})
    print(", ".join(f"{key}: {1e3 * seconds:.2f} ms" for key, seconds in latency.items()))
    with tempfile.TemporaryDirectory() as folder:
        recipe.save(path := Path(folder, "recipe.json"))
        there = _in_a_new_process(_score_of, name, path, score)
    return seconds, here, latency["fp32"] / latency["tuned"], abs(there - here)


def _evaluated(name: str, recipe: Any, score: Score) -> tuple[itc.CompiledModel, float]:
    workload = WORKLOADS[name]
    model, unseen = workload.model(), workload.evaluation()
    fast = itc.compile(
        model,
        workload.example(),
        None,
        recipe,
        workload.calibration(),
        threads=_THREADS,
        cache=False,
    )
    expected, got = (torch.cat([run(*inputs) for inputs in unseen]) for run in (model, fast))
    return fast, score(expected, got, tuple(map(torch.cat, zip(*unseen, strict=True))))


def _score_of(name: str, recipe: Path, score: Score) -> float:
    return _evaluated(name, recipe, score)[1]


def _gigabytes_to_compare(samples: int) -> float:
    workload = WORKLOADS["resnet50"]
    calibration = workload.calibration()
    data = (pixels.roll(n, -1) for n, (pixels,) in enumerate(islice(cycle(calibration), samples)))
    found = itc.compare(workload.model(), workload.example(), None, "w8a8", calibration, data=data)
    print(*found.findings(), *(layer.name for layer in found.ranking[:4]), sep="\n", flush=True)
    # getrusage would count the peak of the process that started this one.
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(peak) * 1024 / 1e9


def _in_a_new_process(function: Callable[..., float], *args: Any) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


CHECKS = {"resnet50": check_resnet50, "minilm": check_minilm, "memory": check_memory}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"of {', '.join(CHECKS)}; by default, all")
    parser.add_argument("--time-budget", type=float, help="for each search, on a busy machine")
    options = parser.parse_args()
    if unknown := set(options.checks) - CHECKS.keys():
        parser.error(f"unknown check {', '.join(unknown)}")
    budget, misses = {"time_budget": options.time_budget} if options.time_budget else {}, 0
    for name in options.checks or CHECKS:
        for figure, value, relation, bound in CHECKS[name](budget):
            met = value >= bound if relation == ">=" else value <= bound
            verdict = "met" if met else "MISSED"
            print(f"{name}: {figure}: {value:.6g} ({relation} {bound:g}, {verdict})", flush=True)
            misses += not met
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
