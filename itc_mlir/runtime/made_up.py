"""Seeded inputs for tensors of given shapes and dtypes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from itc_mlir.runtime.program import TensorSpec
from itc_mlir.support.errors import ExecutionError

Array = NDArray[Any]
Run = Callable[..., Sequence[Array]]

_FLOATS = np.float16, bfloat16, np.float32, np.float64
_INTEGERS = ([*range(-99, 0), *range(1, 100)], range(8), range(1, 4), range(2))
"""The values to try, from the most telling to those that suit a mask or a small table."""


def made_up_inputs(
    specs: Iterable[TensorSpec], run: Run | None = None, seed: int = 0
) -> tuple[Array, ...]:
    """Seeded floats, and ones for the rest: a full mask, a likely index, a safe divisor.

    With `run`, each integer input then varies as widely as the model allows: its results must
    stay as finite as they were, and its checks of indices and divisors must hold.
    """
    rng = np.random.default_rng(seed)
    inputs = [
        np.asarray((rng.standard_normal if x.dtype in _FLOATS else np.ones)(x.shape)).astype(
            x.dtype
        )
        for x in specs
    ]
    integers = [number for number, x in enumerate(inputs) if x.dtype not in _FLOATS]
    faults = _faults(run, inputs) if run and integers else 0
    for number in integers if run else ():
        ones = inputs[number]
        for values in _INTEGERS[-1:] if ones.dtype == np.bool_ else _INTEGERS:
            inputs[number] = np.asarray(rng.choice(values, ones.shape)).astype(ones.dtype)
            if (found := _faults(run, inputs)) <= min(faults, 1):  # pyright: ignore[reportArgumentType]
                faults = found
                break
            inputs[number] = ones
    return tuple(inputs)


def _faults(run: Run, inputs: Sequence[Array]) -> int:
    """2 if the run fails, and 1 if a result is not finite."""
    try:
        return any(x.dtype in _FLOATS and not np.isfinite(x).all() for x in run(*inputs))
    except ExecutionError:
        return 2
