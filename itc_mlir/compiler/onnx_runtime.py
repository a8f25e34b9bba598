"""ONNX Runtime, where it is installed, as the reference for a `.onnx` file."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.dialects import itc
from itc_mlir.dialects.module import IS_RANDOM, RUNTIME_ROUNDS, input_names, main_function
from itc_mlir.dialects.types import F32, F64, HALVES, Array, dtype_of
from itc_mlir.support.errors import MismatchError, summary
from itc_mlir.support.files import PathLike
from itc_mlir.support.metrics import sqnr
from itc_mlir.support.progress import say

_LEAST_DECIBELS = {"float": 60, "half": 30, "quantized": 12}
"""A quantized value that rounds the other way changes every layer after it."""
_MOST_DIFFERENT_INTEGERS = 0.02
"""An index of a maximum differs where two values are nearly equal."""
_NUDGE, _MARGIN = 1e-6, 10
"""A share of each input, and the decibels by which ITC may differ more than that makes it."""


def runtime_call(
    path: PathLike, module: ModuleOp, inputs: Sequence[Array], threads: int = 0
) -> tuple[Callable[[], Any], Any] | None:
    """A call and its first result. None, if it is not installed or cannot run the file."""
    if not is_installed():
        return None
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not threads:  # As a reference it must not fuse integer ops, or let their sums saturate.
        # The second entry has no effect at a lower level.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        call = partial(session.run, None, dict(zip(input_names(module), inputs, strict=True)))
        return call, call()
    except Exception as error:  # Its errors have no base class of their own.
        warnings.warn(f"ONNX Runtime cannot run {path}: {summary(error)}", stacklevel=1)
        return None


def is_installed() -> bool:
    return find_spec("onnxruntime") is not None


def check_against_runtime(
    path: PathLike, module: ModuleOp, inputs: Sequence[Array], results: Sequence[Array]
) -> None:
    """`results` are ITC's for the inputs."""
    if (theirs := runtime_call(path, module, inputs)) is None:
        return
    kind, (call, expected) = _precision(module), theirs
    least = [_LEAST_DECIBELS[kind]] * len(results)
    differences = [*map(partial(_difference, kind=kind), expected, results, least)]
    if any(differences) and IS_RANDOM in main_function(module).attributes:
        return say("itc: the model draws random numbers, so ONNX Runtime cannot check it")
    if any(differences):
        least = [*map(min, least, (own - _MARGIN for own in _own_decibels(call, expected)))]
        if min(least) < 0:
            return say("itc: rounding errors decide this result, so ONNX Runtime cannot check it")
        differences = [*map(partial(_difference, kind=kind), expected, results, least)]
    for number, difference in enumerate(differences):
        if difference:
            raise MismatchError(
                f"output {number} of {path} differs from ONNX Runtime's: {difference}\n"
                "hint: verify=False or --no-verify skips this check"
            )
    say("itc: the result agrees with ONNX Runtime")


def _own_decibels(call: Any, expected: Sequence[Array]) -> list[float]:
    """How well ONNX Runtime agrees with itself when the inputs move by a few roundings.

    A model that takes the sine of a large phase, as vocoders do, leaves little of that.
    """
    rng, feed = np.random.default_rng(0), call.args[1]
    nudged = {
        name: (x * rng.uniform(1 - _NUDGE, 1 + _NUDGE, x.shape)).astype(x.dtype)
        if x.dtype == F32
        else x
        for name, x in feed.items()
    }
    pairs = zip(
        expected, call.func(None, {name: np.asarray(x) for name, x in nudged.items()}), strict=True
    )
    return [
        sqnr(a, b) if a.shape == b.shape and np.isfinite(a).all() and a.any() else np.inf
        for a, b in pairs
    ]


def _precision(module: ModuleOp) -> str:
    rounds = any(isinstance(op, itc.QuantizeOp) for op in module.walk())
    if rounds or RUNTIME_ROUNDS in main_function(module).attributes:
        return "quantized"
    casts = (op for op in module.walk() if isinstance(op, itc.CastOp))
    return "half" if any(dtype_of(op.input) in HALVES for op in casts) else "float"


def _difference(expected: Array, got: Array, least: float, kind: str) -> str | None:
    if expected.shape != got.shape:
        return f"its shape is {[*got.shape]}, and not {[*expected.shape]}"
    if expected.dtype.kind in "biu" and kind != "quantized":
        wrong = np.count_nonzero(expected != got)
        is_close = wrong <= _MOST_DIFFERENT_INTEGERS * got.size
        return None if is_close else f"{wrong} of its {got.size} elements differ"
    expected, got = expected.astype(F64), got.astype(F64)
    if not np.array_equal(
        expected[special := ~np.isfinite(expected)], got[special], equal_nan=True
    ):
        return "its infinities or NaNs differ"
    decibels = sqnr(expected[~special], got[~special])
    return None if decibels >= least else f"the SQNR is {decibels:.1f} dB"
