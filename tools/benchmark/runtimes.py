"""Load an engine's own model file, set up for its lowest latency. Nothing here imports torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Runner = Callable[..., np.ndarray]
"""Takes a model's input arrays and gives its output, which the next call may overwrite."""


def load_openvino(model: Any, threads: int, precision: str = "f32") -> Runner:
    """`model` is a file's path, or a converted model in memory."""
    import openvino

    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # Without this it would leave idle one of two virtual CPUs that share a core.
        "ENABLE_HYPER_THREADING": threads > _openvino_cores(),
        # Without this it silently computes in bfloat16 where the CPU can.
        "INFERENCE_PRECISION_HINT": precision,
    }
    request = openvino.Core().compile_model(model, "CPU", config).create_infer_request()
    return lambda *arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def _openvino_cores() -> int:
    import psutil

    return psutil.cpu_count(logical=False) or 1


def load_onnxruntime(path: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def load_itc(path: Path, threads: int) -> Runner:
    from itc_mlir.runtime import load

    return load(path, threads=threads)


LOADERS = {"itc": load_itc, "openvino": load_openvino, "onnxruntime": load_onnxruntime}
