"""Calls the loops of `tally.ll`, which release the GIL. Values are `[rows, channels]` floats."""

import ctypes
from functools import cache
from importlib.resources import files
from threading import Lock
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from itc_mlir.dialects.types import F32, I64, Array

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
        address = _engine().get_function_address(name)
    ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * len(words))(address)(*words)


@cache
def _engine() -> llvm.ExecutionEngine:
    """Unlike kernels, these loops are scalar, and LLVM's passes make the vectors."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(
        features=llvm.get_host_cpu_features().flatten(), jit=True
    )
    source = (files("itc_mlir.compiler.calibration") / "tally.ll").read_text("utf-8")
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
