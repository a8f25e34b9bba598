"""Turn a workload into each peer's model file, with the peer's own tools, and cache it."""

import logging
import os
import tempfile
from collections.abc import Callable, Collection
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from tools.workloads import Inputs, Workload

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "itc" / "benchmark"
_PACKAGES = ("torch", "transformers", "openvino", "nncf", "onnxruntime")


def peer_file(peer: str, workload: Workload, precision: str) -> Path:
    """The peer's model file. It is converted once for each set of library versions."""
    name, write = _WRITERS[peer, precision]
    versions = "_".join(f"{package}-{version(package)}" for package in _PACKAGES)
    folder = _CACHE / versions / f"{workload.name}-{peer}-{precision}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            unfinished = Path(scratch, "model")
            unfinished.mkdir()
            write(workload, unfinished / name)
            unfinished.rename(folder)
    return folder / name


def openvino_converted(
    model: torch.nn.Module, example: Inputs, varying: Collection[int] = ()
) -> Any:
    import openvino

    shapes = [[-1 if axis in varying else n for axis, n in enumerate(x.shape)] for x in example]
    return openvino.convert_model(model, example_input=example, input=shapes)


def openvino_quantized(model: Any, samples: list[Inputs], is_transformer: bool) -> Any:
    import nncf

    nncf.set_log_level(logging.ERROR)
    nncf.disable_logging()
    data = [tuple(tensor.numpy() for tensor in inputs) for inputs in samples]
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    return nncf.quantize(model, nncf.Dataset(data), subset_size=len(data), model_type=kind)


def _openvino_fp32(workload: Workload, path: Path) -> None:
    import openvino

    model = openvino_converted(workload.model(), workload.example(), workload.varying)
    openvino.save_model(model, path, compress_to_fp16=False)


def _openvino_int8(workload: Workload, path: Path) -> None:
    import openvino

    floats = openvino.Core().read_model(peer_file("openvino", workload, "fp32"))
    model = openvino_quantized(floats, workload.calibration(), workload.transformer)
    openvino.save_model(model, path, compress_to_fp16=False)


def _onnxruntime_fp32(workload: Workload, path: Path) -> None:
    example, options = workload.example(), {"external_data": False, "verbose": False}
    if workload.varying:  # The exporter would fix a batch of 1.
        example = tuple(torch.cat([tensor, tensor]) for tensor in example)
        options["dynamic_shapes"] = [workload.varying] * len(example)
    torch.onnx.export(workload.model(), example, path, **options)


def _onnxruntime_int8(workload: Workload, path: Path) -> None:
    """As its documentation advises: dynamic for transformers, static for CNNs."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(peer_file("onnxruntime", workload, "fp32"))
    # The quantizer transposes weights without updating their recorded shapes.
    del model.graph.value_info[:]
    options = {"per_channel": True, "weight_type": quantization.QuantType.QInt8}
    if workload.transformer:
        quantization.quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], **options)
        return
    feeds = ({model.graph.input[0].name: pixels.numpy()} for (pixels,) in workload.calibration())

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(model, path, Reader(), activation_type=unsigned, **options)


_WRITERS: dict[tuple[str, str], tuple[str, Callable[[Workload, Path], None]]] = {
    ("openvino", "fp32"): ("model.xml", _openvino_fp32),
    ("openvino", "int8"): ("model.xml", _openvino_int8),
    ("onnxruntime", "fp32"): ("model.onnx", _onnxruntime_fp32),
    ("onnxruntime", "int8"): ("model.onnx", _onnxruntime_int8),
}
