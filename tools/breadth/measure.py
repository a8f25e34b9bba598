"""One model's race, in this process. Its figures go to standard output as a line of JSON."""

import argparse
import copy
import json
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from sys import stderr
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch import Tensor, nn

import itc_mlir as itc
from itc_mlir.runtime import Executable
from itc_mlir.support.errors import summary
from itc_mlir.support.timing import median_latencies
from tools.breadth.models import MODELS, Inputs
from tools.breadth.peers import onnxruntime, openvino

PEERS = ("openvino", "onnxruntime", "eager")
PRESETS = {"fp32": None, "int8": "w8a8-dynamic"}
_TUNED = re.compile(
    "conv|linear|matmul|depthwise|winograd|attention|recurrent|norm|softmax|pool|rotary|dynamic"
)


class _Positional(nn.Module):
    """The model as the peers' converters take it. It gives all the tensors that the model gives."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        result = self.model(**dict(zip(self.names, inputs, strict=True)))
        members = result.values() if isinstance(result, dict) else [result]
        return tuple(member for member in members if isinstance(member, Tensor))


Call = Callable[[], Any]


def _calls(peer: str, model: nn.Module, inputs: Any, threads: int) -> Iterator[Call]:
    """In float32, and then in int8."""
    if peer == "eager":
        return iter([partial(model, *inputs)])
    prepare, arrays = (
        {"openvino": openvino, "onnxruntime": onnxruntime}[peer],
        [x.numpy() for x in inputs],
    )
    return (partial(run, *arrays) for run in prepare(model, inputs, threads))


def _first_result(calls: Iterator[Call]) -> tuple[Call, dict[str, Any]]:
    start = time.perf_counter()
    (call := next(calls))()
    return call, {"wait_s": time.perf_counter() - start}


def _seconds_by_kernel(call: Callable[[], Any]) -> Counter[str]:
    seconds, run = Counter[str](), Executable.run

    def timed(self: Executable, addresses: Any, _: Any = None, alone: bool = False) -> Any:
        clock = np.zeros((len(self.program.steps) + 1, 2), np.int64)
        shapes = run(self, addresses, clock.ctypes.data, alone)
        stamps = clock @ [10**9, 1]
        taken = np.where(stamps[:-1] > 0, np.diff(stamps), 0).clip(0)
        for step, time_ in zip(self.program.steps, taken, strict=True):
            seconds[step.kernel] += time_
        return shapes

    with mock.patch.object(Executable, "run", timed):
        call()
    return seconds


def _accelerated(
    model: nn.Module, inputs: Inputs, quantize: str | None
) -> tuple[Any, dict[str, Any]]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        start = time.perf_counter()
        (call := partial(itc.accelerate(model, quantize), **inputs))()
        wait = time.perf_counter() - start
        seconds = _seconds_by_kernel(call)
    untuned = sum(time_ for name, time_ in seconds.items() if not _TUNED.search(name))
    fallbacks = [str(one.message) for one in caught if one.category is itc.FallbackWarning]
    share = untuned / seconds.total() if seconds else 1.0
    kinds = Counter[str]()
    for name, time_ in seconds.items():
        kinds[name.rpartition("_")[0]] += round(float(time_ / seconds.total()), 4)
    return call, {
        "wait_s": wait,
        "untuned": share,
        "fallbacks": fallbacks,
        "kernels": dict(kinds.most_common(8)),
    }


@torch.no_grad()
def measure(
    name: str, peers: list[str], precisions: list[str], threads: int, seconds: float
) -> dict[str, dict[str, Any]]:
    """The figures of each engine in each precision."""
    torch.set_num_threads(threads)
    (model, inputs), calls = MODELS[name].seeded(), dict[tuple[str, str], Call]()
    figures = {precision: dict[str, Any]() for precision in PRESETS}
    for precision in precisions:
        calls[precision, "itc"], figures[precision]["itc"] = _accelerated(
            model, inputs, PRESETS[precision]
        )
    for peer in peers:
        # The converters change a model as they trace it, so each gets its own.
        theirs = _Positional(copy.deepcopy(model), [*inputs]).eval()
        prepared = _calls(peer, theirs, (*inputs.values(),), threads)
        for precision in [*PRESETS][: 1 + ("int8" in precisions and peer != "eager")]:
            try:
                calls[precision, peer], figures[precision][peer] = _first_result(prepared)
            except Exception as error:  # A peer may fail in any way, and then leaves the race.
                figures[precision][peer] = {"failure": summary(error)}
    raced = {" ".join(key): call for key, call in calls.items() if key[0] in precisions}
    for key, latency in median_latencies(raced, seconds, rounds=2).items():
        precision, engine = key.split()
        figures[precision][engine]["latency_ms"] = 1e3 * latency
    return {precision: figures[precision] for precision in precisions}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-e", "--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("-p", "--precisions", nargs="+", choices=PRESETS, default=[*PRESETS])
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.8, help="of timing for each engine")


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("name", choices=MODELS)
    add_arguments(options)
    transformers.logging.set_verbosity_error()
    with redirect_stdout(stderr):
        found = measure(**vars(options.parse_args()))
    print(f"\n{json.dumps(found)}", flush=True)
