"""Measure how closely `w8a8-dynamic` and the peers' int8 follow float32, and their speed."""

import argparse
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import torch
import transformers

import itc_mlir as itc
from itc_mlir.runtime import load
from itc_mlir.support.errors import summary
from itc_mlir.support.metrics import centred_sqnr
from itc_mlir.support.targets import resolve_target
from itc_mlir.support.timing import median_latencies
from tools.breadth.peers import onnxruntime, openvino
from tools.quality.models import TASKS

# Without VNNI, ONNX Runtime's sums saturate unless its weights have 7 bits, as its docs advise.
_PEERS = {
    "onnxruntime": partial(
        onnxruntime,
        quantized=["MatMul", "Gemm", "Conv"],
        reduce_range=bool(resolve_target(None).pair_dot),
    ),
    "openvino": openvino,
}

Figures = dict[str, dict[str, Any]]


@torch.no_grad()
def measure(name: str, options: argparse.Namespace) -> Figures:
    """By engine. The example is batch 0, and the figures come from the batches after it."""
    task = TASKS[name]
    model, example = task.model(), task.inputs(0)
    fast = itc.compile(model, example, quantize=options.preset, threads=options.threads)
    runs: dict[str, Callable[..., Any]] = {"itc": fast}
    if options.against:
        runs["saved"] = load(options.against / f"{name}.itc")
    for peer in options.peers:
        try:
            *_, runs[peer] = _PEERS[peer](task.model(), example, options.threads)
        except Exception as error:  # A peer may fail in any way, and then leaves the race.
            print(f"{peer} fails on {name}: {summary(error)}")
    batches = [task.inputs(number) for number in range(1, 1 + options.batches)]
    expected, figures = [task.counted(x, model(*x)) for x in batches], Figures()
    for engine, run in runs.items():
        results = (run(*(x.numpy() for x in inputs)) for inputs in batches)
        firsts = (
            torch.as_tensor(y[0] if isinstance(y, list | tuple) else y).clone() for y in results
        )
        got = [*map(task.counted, batches, firsts)]
        sqnr = centred_sqnr(torch.cat(expected), torch.cat(got))
        figures[engine] = {"sqnr": sqnr, "answers": task.answers(batches, expected, got)}
    calls = {engine: partial(run, *(x.numpy() for x in example)) for engine, run in runs.items()}
    for engine, seconds in median_latencies(calls, options.seconds, rounds=3).items():
        figures[engine]["ms"] = 1e3 * seconds
    figures["itc"]["report"] = fast.quantization
    return figures


def _row(name: str, figures: Figures, engines: list[str]) -> str:
    def cell(one: dict[str, Any] | None) -> str:
        return (
            f"{one['sqnr']:.1f} dB, {one['answers'][1]:.4f}, {one['ms']:.0f} ms" if one else "fails"
        )

    report, measure_name = figures["itc"]["report"], figures["itc"]["answers"][0]
    cells = [name, measure_name, f"{report.sqnr:.1f} dB", f"{report.integer_share:.0%}"]
    return f"| {' | '.join([*cells, *(cell(figures.get(engine)) for engine in engines)])} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.quality", description=__doc__)
    parser.add_argument("-m", "--models", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("-e", "--peers", nargs="*", choices=_PEERS, default=[*_PEERS])
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--preset", default="w8a8-dynamic")
    parser.add_argument("--batches", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=0.8, help="of timing for each engine")
    parser.add_argument(
        "--against", type=Path, help="a folder with a saved NAME.itc for each model"
    )
    options, results = parser.parse_args(), list[Figures]()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    engines = ["itc", *["saved"] * bool(options.against), *options.peers]
    columns = ["Model", "Answers", "Printed", "Integers", *engines]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in options.models:
        with redirect_stdout(sys.stderr):
            results.append(measure(name, options))
        print(_row(name, results[-1], engines), flush=True)
    for engine in engines:
        if found := [figures for figures in results if engine in figures]:
            sqnrs = [figures[engine]["sqnr"] for figures in found]
            time = geometric_mean(figures[engine]["ms"] / figures["itc"]["ms"] for figures in found)
            print(
                f"\n{engine}: mean {fmean(sqnrs):.1f} dB, least {min(sqnrs):.1f} dB,",
                f"{time:.2f} times ITC's time",
            )


if __name__ == "__main__":
    main()
