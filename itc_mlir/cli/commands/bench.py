"""Compile a model, or load a saved .itc, and measure its latency, beside its own runtime's."""

import argparse
import time
from collections.abc import Callable

from itc_mlir.cli.options import add_compile_arguments, add_model_arguments, seconds
from itc_mlir.support.progress import progress
from itc_mlir.support.timing import median_latencies


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_compile_arguments(parser)
    parser.add_argument("--seconds", type=seconds, default=2.0, help="how long to time each engine")


def run(options: argparse.Namespace) -> None:
    calls = _calls(options)
    with progress("Timing"):
        latencies = median_latencies(calls, options.seconds)
    for engine, latency in latencies.items():
        print(f"{engine:8}{1e3 * latency:10.3f} ms")
    for peer in latencies.keys() - {"itc"}:
        print(f"speedup {latencies[peer] / latencies['itc']:10.2f}")


def _calls(options: argparse.Namespace) -> dict[str, Callable[[], object]]:
    from itc_mlir.cli.artifacts import is_artifact, load_artifact
    from itc_mlir.cli.models import load_subject

    if is_artifact(options):
        executable, call = load_artifact(options)
        print(f"target: {executable.program.target.name}; threads: {executable.threads}")
        return {"itc": call}
    subject = load_subject(options)
    start = time.perf_counter()
    fast = subject.compile(options)
    threads = fast.executable.threads
    print(f"compiled in {time.perf_counter() - start:.1f} s; threads: {threads}", flush=True)
    calls = {"itc": subject.call_of(fast)}
    if subject.is_torch:
        calls["eager"] = subject.eager_call(threads)
    elif subject.onnx_file:
        from itc_mlir.compiler.onnx_runtime import runtime_call

        if peer := runtime_call(subject.onnx_file, subject.model, subject.args, threads):
            calls["ort"], _ = peer
    return calls
