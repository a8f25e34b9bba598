"""One model's race, in this process. Its figures go to standard output as a line of JSON."""

import argparse
import json
import re
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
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
from tools.benchmark.conversion import openvino_converted
from tools.benchmark.runtimes import load_onnxruntime, load_openvino
from tools.breadth.models import MODELS, Inputs

PEERS = ("openvino", "onnxruntime", "eager")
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


def _openvino(model: nn.Module, inputs: Any, threads: int, is_int8: bool) -> Callable[[], Any]:
    converted = openvino_converted(model, inputs)
    if is_int8:  # With 8-bit weights, its products quantize their inputs at run time.
        import nncf

        converted = nncf.compress_weights(converted, mode=nncf.CompressWeightsMode.INT8_SYM)
    return partial(load_openvino(converted, threads), *(x.numpy() for x in inputs))


def _onnxruntime(model: nn.Module, inputs: Any, threads: int, is_int8: bool) -> Callable[[], Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, inputs, path, dynamo=False, opset_version=20)
        if is_int8:
            from onnxruntime.quantization import quantize_dynamic

            quantize_dynamic(path, path, op_types_to_quantize=["MatMul", "LSTM"], per_channel=True)
        return partial(load_onnxruntime(path, threads), *(x.numpy() for x in inputs))


def _seconds_by_kernel(call: Callable[[], Any]) -> Counter[str]:
    seconds, run = Counter[str](), Executable.run

    def timed(self: Executable, addresses: Any, _: Any = None, alone: bool = False) -> Any:
        clock = np.zeros((len(self.program.steps) + 1, 2), np.int64)
        shapes = run(self, addresses, clock.ctypes.data, alone)
        taken = np.diff(clock @ [1, 1e-9]).clip(0)
        for step, time_ in zip(self.program.steps, taken, strict=True):
            seconds[step.kernel] += time_
        return shapes

    with mock.patch.object(Executable, "run", timed):
        for _ in range(3):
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
        kinds[name.rpartition("_")[0]] += round(time_ / seconds.total(), 4)
    return call, {
        "wait_s": wait,
        "untuned": share,
        "fallbacks": fallbacks,
        "kernels": dict(kinds.most_common(8)),
    }


@torch.no_grad()
def measure(
    name: str, peers: list[str], quantize: str | None, threads: int, seconds: float
) -> dict[str, Any]:
    torch.set_num_threads(threads)
    model, inputs = MODELS[name].seeded()
    calls, figures = dict[str, Any](), dict[str, Any]()
    calls["itc"], figures["itc"] = _accelerated(model, inputs, quantize)
    # The converters change a model as they trace it, so they get their own.
    theirs = _Positional(MODELS[name].seeded()[0], [*inputs]).eval(), (*inputs.values(),)
    for peer in peers:
        start = time.perf_counter()
        try:
            prepare = {"openvino": _openvino, "onnxruntime": _onnxruntime}.get(peer)
            call = (
                prepare(*theirs, threads, bool(quantize))
                if prepare
                else partial(theirs[0], *theirs[1])
            )
            call()
        except Exception as error:  # A peer may fail in any way, and then leaves the race.
            figures[peer] = {"failure": summary(error)}
        else:
            calls[peer], figures[peer] = call, {"wait_s": time.perf_counter() - start}
    for engine, latency in median_latencies(calls, seconds, rounds=3).items():
        figures[engine]["latency_ms"] = 1e3 * latency
    return figures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument(
        "-q", "--quantize", choices=["w8a8-dynamic"], help="race int8 with dynamic ranges"
    )
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing for each engine")


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("name", choices=MODELS)
    add_arguments(options)
    transformers.logging.set_verbosity_error()
    with redirect_stdout(stderr):
        found = measure(**vars(options.parse_args()))
    print(json.dumps(found))
