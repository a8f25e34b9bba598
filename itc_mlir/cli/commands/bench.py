"""Compile a model and measure its latency, beside eager PyTorch's."""

import argparse
import time

from itc_mlir.cli.options import add_compile_arguments, add_model_arguments, seconds
from itc_mlir.timing import median_latencies


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_compile_arguments(parser)
    parser.add_argument("--seconds", type=seconds, default=2.0, help="how long to time each engine")


def run(options: argparse.Namespace) -> None:
    from itc_mlir.cli.models import load_subject

    subject = load_subject(options)
    start = time.perf_counter()
    fast = subject.compile(options)
    threads = fast.executable.threads
    print(f"compiled in {time.perf_counter() - start:.1f} s; threads: {threads}", flush=True)
    calls = {"itc": subject.call_of(fast)}
    if subject.is_torch:
        calls["eager"] = subject.eager_call(threads)
    latencies = median_latencies(calls, options.seconds)
    for engine, latency in latencies.items():
        print(f"{engine:8}{1e3 * latency:10.3f} ms")
    if subject.is_torch:
        print(f"speedup {latencies['eager'] / latencies['itc']:10.2f}")
