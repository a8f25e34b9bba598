"""`itc.apply_encodings`."""

import warnings
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.dialects import itc
from itc_mlir.exporters.encodings.reading import read_encodings
from itc_mlir.support.errors import InputError
from itc_mlir.support.files import PathLike
from itc_mlir.transforms.handover.encoding import Encoding, Port
from itc_mlir.transforms.handover.graph import Graph
from itc_mlir.transforms.handover.stripping import Site, value_at

_MOST_LISTED = 10
_MOST_OVERSHOOT = 4
"""Calibration may clip a weight, but not to a quarter of its range."""


def apply_encodings(module: ModuleOp, path: PathLike, *, strict: bool = True) -> list[str]:
    """Quantize a float module in place, with the exact scales of an AIMET encodings file.

    An entry that matches no tensor is an error. With `strict=False` it is a warning, and the names
    of such entries are returned.
    """
    graph, encodings = Graph(module), read_encodings(path)
    if graph.encodings:
        raise InputError("the module is quantized already\nhint: run remove-quantization first")
    for problem in encodings.problems:
        warnings.warn(problem, stacklevel=2)
    named: dict[str | Port, list[Site]] = {name: [one] for one, name in graph.names.tensors.items()}
    unmatched = list[str]()
    for key, encoding in (encodings.activations | encodings.parameters).items():
        sites = graph.ports.get(key, []) if isinstance(key, Port) else named.get(key, [])
        if not sites:
            unmatched.append(str(key))
        for site in sites:
            _set(graph, site, encoding, f"{path}: entry {str(key)!r}")
    if unmatched:
        message = f"{path} has entries that match no tensor of the module: {listed(unmatched)}"
        if strict:
            raise InputError(
                f"{message}\nhint: an export describes the module that it came from, after "
                "remove-quantization; strict=False applies the other entries"
            )
        warnings.warn(message, stacklevel=2)
    graph.store_in(module)
    return unmatched


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _set(graph: Graph, site: Site, encoding: Encoding, place: str) -> None:
    first = graph.encodings.setdefault(site, encoding)
    if not all(map(np.array_equal, (first.bits, *first.ends), (encoding.bits, *encoding.ends))):
        raise InputError(f"{place} contradicts an earlier one for {graph.names.tensors[site]}")
    if (weight := itc.constant_value(value_at(site))) is not None and weight.size:
        peak, reach = np.abs(weight).max(), np.abs(encoding.ends).max()
        if np.inf > peak > _MOST_OVERSHOOT * reach:
            warnings.warn(
                f"{place} reaches {reach:g}, but the weight {peak:g}: it may be another model's",
                stacklevel=3,
            )
