"""Reads `[min, max]` ranges by module name, in the layout of MobileQuant's `act_dict.json`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from itc_mlir.exporters.encodings.json_file import read_object
from itc_mlir.support.errors import FormatError
from itc_mlir.support.files import PathLike
from itc_mlir.transforms.handover.encoding import Port

Range = tuple[float, float]

_PORTS = {"input": ("input", 0), "input2": ("input", 1), "output": ("output", 0)}
_LARGEST = float(np.finfo(np.float32).max)


def read_ranges(source: PathLike | Mapping[str, Any]) -> dict[Port, Range]:
    """From a file, or from the same thing as a dict."""
    ranges = dict[Port, Range]()
    modules = source if isinstance(source, Mapping) else read_object(source, _PORTS)
    for module, sides in modules.items():
        place = f"{'the ranges' if modules is source else source}: entry {module!r}"
        if not isinstance(sides, Mapping) or not isinstance(module, str):
            raise FormatError(f"{place} must map {', '.join(_PORTS)} to [min, max]")
        for key, pair in sides.items():
            if key not in _PORTS:
                raise FormatError(f"{place} has the key {key!r}; the keys are {', '.join(_PORTS)}")
            ranges[Port(module, *_PORTS[key])] = _range(pair, f"{place}: {key}")
    return ranges


def _range(pair: Any, place: str) -> Range:
    if not isinstance(pair, list | tuple) or len(pair) != 2 or not all(map(_is_finite, pair)):
        raise FormatError(f"{place} must be [min, max], two finite numbers, not {pair!r:.60}")
    if pair[0] > pair[1]:
        raise FormatError(f"{place}: min {pair[0]:g} is above max {pair[1]:g}")
    return float(pair[0]), float(pair[1])


def _is_finite(number: Any) -> bool:
    is_number = isinstance(number, int | float | np.floating) and not isinstance(number, bool)
    return is_number and bool(abs(number) <= _LARGEST)
