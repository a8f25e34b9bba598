"""The statistics of every layer's input, and the file that holds them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import Array
from itc_mlir.dialects.varying import accepts
from itc_mlir.support.errors import FormatError, InputError
from itc_mlir.support.files import PathLike, replacing
from itc_mlir.transforms.quantization.layers import Layer
from itc_mlir.transforms.quantization.samples import Sample
from itc_mlir.transforms.quantization.statistics import Histogram, Moments, Statistics
from itc_mlir.transforms.values import parameter_name

_DERIVED = re.compile(r":|(^|\.)(constant\.\d+|lifted_tensor_\d+)$")
"""In the name of what the importer or a pass has computed."""
_FORMAT, _VERSIONS = "itc-calibration", ("1", "2")


@dataclass(frozen=True, eq=False)
class Calibration:
    """What `itc.calibrate` found. It serves any recipe, and the same model at any input shape."""

    _statistics: dict[str, Statistics]
    _fingerprints: dict[str, str]
    _samples: Sequence[Sample] = field(default=())
    """The first few, to measure the quantized model on. They are not saved."""
    _weights: dict[str, str] = field(default_factory=dict)
    """What `weight_digests` gave. A file of version 1 has none."""

    def __repr__(self) -> str:
        return f"<Calibration of {len(self._statistics)} layers>"

    def save(self, path: PathLike) -> None:
        arrays = {
            f"{name}.input.{key}": array
            for name, statistics in self._statistics.items()
            for key, array in statistics.arrays().items()
        }
        header = {"format": _FORMAT, "version": _VERSIONS[-1]}
        header |= {"layers": json.dumps(self._fingerprints), "weights": json.dumps(self._weights)}
        with replacing(path) as temporary:
            save_file(arrays, temporary, header)

    @classmethod
    def load(cls, path: PathLike) -> "Calibration":
        try:
            with safe_open(path, "numpy") as file:
                header = file.metadata() or {}
                if header.get("format") != _FORMAT or header.get("version") not in _VERSIONS:
                    known = " or ".join(_VERSIONS)
                    raise FormatError(f"{path} is not a calibration file of version {known}")
                fingerprints = dict(json.loads(header["layers"]))
                weights = {} if header["version"] == "1" else dict(json.loads(header["weights"]))
                statistics = {name: _read(file, name) for name in fingerprints}
                return cls(statistics, fingerprints, (), weights)
        except OSError as error:
            raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise FormatError(f"{path} is not a whole calibration file: {error}") from error


def weight_digests(module: ModuleOp) -> dict[str, str]:
    """Of the model's own weights, which no input shape has a part in. Passes fold some away."""
    return {
        name: xxhash.xxh3_64_hexdigest(
            np.ascontiguousarray(op.array).reshape(-1).view(np.uint8).data
        )
        for op in module.walk()
        if isinstance(op, itc.ParameterOp)
        and not _DERIVED.search(name := parameter_name(op.result) or "")
    }


def require_same_weights(calibration: Calibration, module: ModuleOp) -> None:
    for name, digest in weight_digests(module).items():
        if calibration._weights.get(name, digest) != digest:
            owner = name.rpartition(".")[0] or name
            raise InputError(f"the weights of {owner} have changed since it was calibrated")


def statistics_of(calibration: Calibration, layer: Layer) -> Statistics:
    if layer.name not in calibration._statistics:
        raise InputError(f"the calibration has nothing on {layer.name}: it is another model's")
    if calibration._fingerprints[layer.name] != layer.fingerprint:
        raise InputError(f"the weights of {layer.name} have changed since it was calibrated")
    statistics = calibration._statistics[layer.name]
    found, expected = statistics.arrays(), Statistics.empty(layer.ops[0]).arrays()
    if any(found[key].shape != expected[key].shape for key in expected):
        raise InputError(f"the calibration of {layer.name} does not fit its input")
    return statistics


def kept_samples(calibration: Calibration, module: ModuleOp) -> list[Sample]:
    """There are none if the calibration was loaded, or made for other input shapes."""
    return [sample for sample in calibration._samples if accepts(module, sample)]


def _read(file: Any, layer: str) -> Statistics:
    def arrays(*keys: str) -> list[Array]:
        return [file.get_tensor(f"{layer}.input.{key}") for key in keys]

    statistics = Statistics(
        Histogram(*arrays("low", "high", "counts", "samples", "records")),
        Moments(*arrays("count", "sums", "products")),
    )
    if not (statistics.histogram.samples > 0).all():
        raise ValueError(f"it has seen no sample of {layer}")
    if any(np.isnan(array).any() for array in statistics.arrays().values()):
        raise ValueError(f"it holds NaN for {layer}")
    return statistics
