"""ONNX Runtime, where it is installed, as the reference for a `.onnx` file."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.dialects import itc
from itc_mlir.dialects.module import input_names
from itc_mlir.dialects.types import F64, HALVES, Array, dtype_of
from itc_mlir.support.errors import MismatchError, summary
from itc_mlir.support.files import PathLike
from itc_mlir.support.metrics import sqnr
from itc_mlir.support.progress import say

_LEAST_DECIBELS = {"float": 60, "half": 30, "quantized": 12}
"""A quantized value that rounds the other way changes every layer after it."""
_MOST_DIFFERENT_INTEGERS = 0.02
"""An index of a maximum differs where two values are nearly equal."""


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
    kind = _precision(module)
    for number, (got, expected) in enumerate(zip(results, theirs[1], strict=True)):
        if difference := _difference(np.asarray(expected), got, kind):
            raise MismatchError(
                f"output {number} of {path} differs from ONNX Runtime's: {difference}\n"
                "hint: verify=False or --no-verify skips this check"
            )
    say("itc: the result agrees with ONNX Runtime")


def _precision(module: ModuleOp) -> str:
    if any(isinstance(op, itc.QuantizeOp) for op in module.walk()):
        return "quantized"
    casts = (op for op in module.walk() if isinstance(op, itc.CastOp))
    return "half" if any(dtype_of(op.input) in HALVES for op in casts) else "float"


def _difference(expected: Array, got: Array, kind: str) -> str | None:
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
    return None if decibels >= _LEAST_DECIBELS[kind] else f"the SQNR is {decibels:.1f} dB"
