"""The statistics of every layer's input, and the file that holds them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.dialects.types import Array
from itc_mlir.dialects.varying import accepts
from itc_mlir.errors import FormatError, InputError
from itc_mlir.files import PathLike, replacing
from itc_mlir.transforms.quantization.layers import Layer
from itc_mlir.transforms.quantization.samples import Sample
from itc_mlir.transforms.quantization.statistics import Histogram, Moments, Statistics

_FORMAT, _VERSION = "itc-calibration", "1"


@dataclass(frozen=True, eq=False)
class Calibration:
    """What `itc.calibrate` found. It serves any recipe, and the same model at any input shape."""

    _statistics: dict[str, Statistics]
    _fingerprints: dict[str, str]
    _samples: Sequence[Sample] = field(default=())
    """The first few, to measure the quantized model on. They are not saved."""

    def __repr__(self) -> str:
        return f"<Calibration of {len(self._statistics)} layers>"

    def save(self, path: PathLike) -> None:
        arrays = {
            f"{name}.input.{key}": array
            for name, statistics in self._statistics.items()
            for key, array in statistics.arrays().items()
        }
        header = {"format": _FORMAT, "version": _VERSION, "layers": json.dumps(self._fingerprints)}
        with replacing(path) as temporary:
            temporary.touch()  # Fails with the system's own reason if the folder is missing.
            save_file(arrays, temporary, header)

    @classmethod
    def load(cls, path: PathLike) -> "Calibration":
        try:
            with safe_open(path, "numpy") as file:
                header = file.metadata() or {}
                if (header.get("format"), header.get("version")) != (_FORMAT, _VERSION):
                    raise FormatError(f"{path} is not a calibration file of version {_VERSION}")
                fingerprints = dict(json.loads(header["layers"]))
                return cls({name: _read(file, name) for name in fingerprints}, fingerprints)
        except OSError as error:
            raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise FormatError(f"{path} is not a whole calibration file: {error}") from error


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

    return Statistics(
        Histogram(*arrays("low", "high", "counts", "samples", "records")),
        Moments(*arrays("count", "sums", "products")),
    )
