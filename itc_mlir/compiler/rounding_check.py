"""Checks a quantized module's machine code against the interpreter.

The two add floats in different orders, so a value near a tie may round either way, and in a deep
network each such flip causes more. How far that leads depends on the model, so it is measured: the
interpreter runs again with every rounded value nudged, and the code may stray about as far.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from itc_mlir.compiler.made_up import trial_run
from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, F64, FLOATS, HALVES, Array, dtype_of
from itc_mlir.ir.interpreter import interpret
from itc_mlir.ir.interpreter.execution import Observer
from itc_mlir.runtime import Executable
from itc_mlir.support.errors import MismatchError
from itc_mlir.support.metrics import decibels
from itc_mlir.support.progress import progress
from itc_mlir.transforms.quantization.statistics import is_mask
from itc_mlir.transforms.values import readers

_FLOAT_NOISE = 1e-6
"""The share of an output's power, 60 dB down, that needs no flip to explain it."""
_NUDGE = 1e-5
"""Of a value's size. It is several times the error of a kernel's sums and polynomials."""
_MOST_NUDGED_RUNS = 8
_MARGIN = 9
"""In power. With so many runs, chance alone passes it in under 1 of 1,000 one-number outputs."""


def check_against_interpreter(
    module: ModuleOp, executable: Executable, inputs: Sequence[Array] | None
) -> None:
    """Without inputs it makes some up, and checks nothing if the model refuses those."""
    with progress("Checking against the interpreter"):
        trial = trial_run(partial(interpret, module), inputs, executable.program.example_inputs)
        if trial is None:
            return
        inputs, expected = trial
        results = executable(*map(np.copy, inputs))  # It may write to some.
        noise = np.array([*map(_noise, expected, results)])
        allowed = _FLOAT_NOISE * np.array([*map(_power, expected)])
        for run in range(_MOST_NUDGED_RUNS):
            if (noise <= allowed).all():
                return
            nudged = interpret(module, *inputs, observe=_nudging(run))
            allowed = np.maximum(allowed, _MARGIN * np.array([*map(_noise, expected, nudged)]))
    for number in np.flatnonzero(noise > allowed).tolist():
        power = _power(expected[number])
        figures = (
            f"the SQNR is {decibels(power, noise[number]):.1f} dB, "
            f"and rounding explains no less than {decibels(power, allowed[number]):.1f} dB"
            if power and np.isfinite(noise[number])
            else "it has other integers, infinities or NaNs, or another shape"
        )
        raise MismatchError(
            f"output {number} of the quantized machine code differs from the interpreter's: "
            f"{figures}\nhint: this is a fault in ITC; verify=False or --no-verify skips the check"
        )


def _power(array: Array) -> float:
    """Integers have none, since they are right or wrong."""
    wide = array.astype(F64)
    return float(np.square(wide[~is_mask(wide)]).sum()) if array.dtype in FLOATS else 0.0


def _noise(expected: Array, got: Array) -> float:
    if expected.shape != got.shape:
        return np.inf
    if expected.dtype not in FLOATS:
        return float(np.count_nonzero(expected != got))
    expected, got = expected.astype(F64), got.astype(F64)
    if (is_mask(got) != (masked := is_mask(expected))).any():
        return np.inf
    return float(np.square(expected[~masked] - got[~masked]).sum())


def _nudging(run: int) -> Observer:
    """Runs come in pairs of opposite signs, so that one of a pair flips any value near a tie."""
    rng, step = np.random.default_rng(run // 2), F32.type(_NUDGE * (-1) ** run)

    def nudged(value: SSAValue, array: Array) -> Array | None:
        if (
            array.dtype != F32
            or not array.size
            or not any(_rounds(x, value) for x in readers(value))
        ):
            return None
        sizes = np.abs(array)
        sizes = np.where(is_mask(sizes), F32.type(0), sizes)
        signs = rng.integers(2, size=array.shape, dtype=np.int8) * 2 - 1
        return np.asarray(array + (sizes + sizes.mean()) * step * signs, F32)

    return nudged


def _rounds(op: Operation, value: SSAValue) -> bool:
    """Or picks among values that may be tied."""
    if isinstance(op, itc.CastOp):
        return dtype_of(op.result) in HALVES
    kinds = itc.QuantizeOp | itc.DynamicQuantizeOp | itc.ArgReduceOp | itc.SortOp
    return isinstance(op, kinds) and op.operands[0] is value
