"""Calls the loops of `tally.ll`, which release the GIL. Values are `[rows, channels]` floats."""

import ctypes
from functools import cache
from importlib.resources import files
from threading import Lock
from typing import NamedTuple

import numpy as np

from itc_mlir.dialects.types import F32, I64, Array
from itc_mlir.lowering.llvm.assembly import vectorized_object_code
from itc_mlir.runtime.linking import LinkedCode
from itc_mlir.support.targets import resolve_target

_COMPILING = Lock()


class Survey(NamedTuple):
    low: Array
    high: Array
    records: Array
    """`[below or above, count or sum of squares, channels]`. The sums are NaN if a value is."""


def survey(values: Array, low: Array, high: Array) -> Survey:
    """Each channel's extremes, and the values that pass `low` and `high`."""
    found = np.zeros((6, values.shape[1]), F32)
    found[0], found[1] = np.inf, -np.inf
    _call("survey", values, *values.shape, low, high, *found)
    return Survey(found[0], found[1], found[2:].reshape(2, 2, -1))


def count(values: Array, gains: Array, counts: Array) -> None:
    """Add each value to its channel's histogram, `ceil(value * gain)` bins from the middle."""
    channels, bins = counts.shape
    zero_bins, places = counts.reshape(-1)[bins // 2 :], np.empty(channels, I64)
    _call("count", values, *values.shape, gains, zero_bins, bins, places)


def _call(name: str, *arguments: Array | int) -> None:
    words = [one if isinstance(one, int) else one.ctypes.data for one in arguments]
    with _COMPILING:
        address = _code().address_of(name)
    ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * len(words))(address)(*words)


@cache
def _code() -> LinkedCode:
    source = (files("itc_mlir.compiler.calibration") / "tally.ll").read_text("utf-8")
    return LinkedCode([vectorized_object_code(source, resolve_target(None))], ["survey", "count"])
