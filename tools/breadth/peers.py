"""Each peer's form of a model: in float32, and then in int8 without calibration data."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tools.benchmark.conversion import openvino_converted
from tools.benchmark.runtimes import load_onnxruntime, load_openvino

Run = Callable[..., Any]
"""It takes NumPy arrays."""


def openvino(model: nn.Module, inputs: tuple[Tensor, ...], threads: int) -> Iterator[Run]:
    converted = openvino_converted(model, inputs)
    yield load_openvino(converted, threads)
    import nncf

    # With 8-bit weights, its products quantize their inputs at run time.
    compressed = nncf.compress_weights(converted.clone(), mode=nncf.CompressWeightsMode.INT8_SYM)
    yield load_openvino(compressed, threads)


def onnxruntime(
    model: nn.Module,
    inputs: tuple[Tensor, ...],
    threads: int,
    quantized: Sequence[str] = ("MatMul", "LSTM"),
    reduce_range: bool = False,
) -> Iterator[Run]:
    """Its dynamically quantized convolutions are slower than its float ones."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, inputs, path, dynamo=False, opset_version=20)
        yield load_onnxruntime(path, threads)
        quantize_dynamic(
            path,
            path,
            op_types_to_quantize=[*quantized],
            per_channel=True,
            reduce_range=reduce_range,
        )
        yield load_onnxruntime(path, threads)
