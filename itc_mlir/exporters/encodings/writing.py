"""Writes encodings in each version of AIMET's format."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from itc_mlir.support.errors import InputError, UnsupportedError
from itc_mlir.transforms.handover.encoding import Encoding, Encodings, Port

BY_LAYER = "torch"
DEFAULT_VERSION = "1.0.0"


def encodings_text(encodings: Encodings, version: str) -> str:
    """For `BY_LAYER` the activations must be keyed by `Port`, and for the others by name."""
    require_version(version)
    return json.dumps(_DOCUMENTS[version](encodings), indent=1) + "\n"


def require_version(version: object) -> None:
    if not isinstance(version, str) or version not in _DOCUMENTS:
        raise InputError(f"the version must be one of {', '.join(_DOCUMENTS)}, not {version!r}")


def _version_0(encodings: Encodings) -> dict[str, Any]:
    return {
        "version": "0.6.1",
        "activation_encodings": _sections_0(encodings.activations, is_parameter=False),
        "param_encodings": _sections_0(encodings.parameters, is_parameter=True),
    }


def _by_layer(encodings: Encodings) -> dict[str, Any]:
    modules = dict[str, Any]()
    for port, (entry,) in _sections_0(encodings.activations, is_parameter=False).items():
        assert isinstance(port, Port)
        modules.setdefault(port.module, {}).setdefault(port.side, {})[str(port.position)] = entry
    return _version_0(Encodings({}, encodings.parameters)) | {"activation_encodings": modules}


def _sections_0(tensors: Mapping[Any, Encoding], is_parameter: bool) -> dict[Any, Any]:
    return {name: _entry_0(name, encoding, is_parameter) for name, encoding in tensors.items()}


def _entry_0(name: str | Port, encoding: Encoding, is_parameter: bool) -> list[dict[str, Any]]:
    if encoding.block:
        raise UnsupportedError(f"{name} has scales per block, which need version 1.0.0 or 2.0.0")
    _require_usual_axis(name, encoding, is_parameter)
    shared = {"dtype": "int", "bitwidth": encoding.bits, "is_symmetric": str(encoding.symmetric)}
    columns = (*encoding.ends, encoding.scale, -encoding.zero_point)
    rows = zip(*(np.ravel(column).tolist() for column in columns), strict=True)
    return [shared | dict(zip(("min", "max", "scale", "offset"), row, strict=True)) for row in rows]


def _version_1(encodings: Encodings) -> dict[str, Any]:
    return {
        "version": "1.0.0",
        "activation_encodings": [_entry_1(*one, False) for one in encodings.activations.items()],
        "param_encodings": [_entry_1(*one, True) for one in encodings.parameters.items()],
    }


def _entry_1(name: str | Port, encoding: Encoding, is_parameter: bool) -> dict[str, Any]:
    _require_usual_axis(name, encoding, is_parameter)
    layout = "PER_CHANNEL" if encoding.scale.ndim else "PER_TENSOR"
    return {
        "name": name,
        "enc_type": "PER_BLOCK" if encoding.block else layout,
        "dtype": "INT",
        "bw": encoding.bits,
        "is_sym": encoding.symmetric,
        **({"block_size": encoding.block} if encoding.block else {}),
        "scale": np.ravel(encoding.scale).tolist(),
        "offset": np.ravel(-encoding.zero_point).tolist(),
    }


def _require_usual_axis(name: str | Port, encoding: Encoding, is_parameter: bool) -> None:
    usual = (None, 1 if encoding.block else 0)
    if encoding.scale.ndim and not (is_parameter and encoding.axis in usual):
        raise UnsupportedError(
            f"{name} has scales along axis {encoding.axis}, which only version 2.0.0 can say"
        )


def _version_2(encodings: Encodings) -> dict[str, Any]:
    tensors = [*encodings.activations.items(), *encodings.parameters.items()]
    return {"version": "2.0.0", "encodings": [_entry_2(*one) for one in tensors]}


def _entry_2(name: str | Port, encoding: Encoding) -> dict[str, Any]:
    dtype = f"{'' if encoding.signed else 'u'}int{encoding.bits}"
    entry = {"name": name, "output_dtype": dtype, "y_scale": encoding.scale.tolist()}
    if encoding.stored_zero_point.any():
        entry["y_zero_point"] = encoding.stored_zero_point.tolist()
    if encoding.scale.ndim:
        entry["axis"] = int(bool(encoding.block)) if encoding.axis is None else encoding.axis
    if encoding.block:
        entry["block_size"] = encoding.block
    return entry


_DOCUMENTS: dict[str, Callable[[Encodings], dict[str, Any]]] = {
    "0.6.1": _version_0,
    "1.0.0": _version_1,
    "2.0.0": _version_2,
    BY_LAYER: _by_layer,
}
