"""PyTorch's tensors as NumPy's arrays and back, with neither torch nor xDSL imported."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from itc_mlir.support.errors import InputError, summary

_NUMBERS = {bool, int, float}


def as_array(value: Any) -> NDArray[Any]:
    """The elements of an array, a scalar or a PyTorch tensor, shared where that is possible."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    if str(value.dtype) == "torch.bfloat16":
        bits = value.detach().resolve_neg().view(sys.modules["torch"].int16)
        return bits.numpy(force=True).view(bfloat16)
    return value.numpy(force=True)


def as_scalar(value: Any, dtype: np.dtype[Any]) -> Any:
    """A Python number in that dtype, if it is of a kind that the dtype holds. Else the value."""
    kinds = {"b": (bool,), "i": (int,), "u": (int,)}.get(dtype.kind, (int, float))
    with suppress(OverflowError):
        return np.array(value, dtype) if type(value) in kinds else value
    return value


def with_scalars(args: tuple[Any, ...], specs: Sequence[Any]) -> tuple[Any, ...]:
    """Python numbers become arrays, of the dtypes that the specs ask for."""
    if len(args) != len(specs) or _NUMBERS.isdisjoint(map(type, args)):
        return args
    return tuple(as_scalar(x, spec.dtype) for x, spec in zip(args, specs, strict=True))


def input_array(value: Any, name: str) -> NDArray[Any]:
    """Like `as_array`, for what a caller has passed."""
    if not hasattr(value, "detach") and not isinstance(value, np.ndarray | np.generic):
        raise InputError(f"{name} must be a tensor or an array, not {type(value).__name__}")
    if not getattr(value, "is_cpu", True):
        raise InputError(f"{name} must be on the CPU, not on {value.device}")  # pyright: ignore[reportAttributeAccessIssue]
    try:
        return as_array(value)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{name} must be a plain dense tensor: {summary(error)}") from error


def as_tensor(array: NDArray[Any]) -> Any:
    """A tensor that shares the array's memory, for a caller that has imported torch."""
    torch = sys.modules["torch"]
    if array.dtype == bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
