"""PyTorch tensors as the inputs and outputs of native code."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from itc_mlir.importers.torch.private import wraps_a_tensor
from itc_mlir.support.arrays import as_tensor
from itc_mlir.support.errors import InputError

ArrayValue = np.ndarray | np.generic


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return as_tensor(np.empty(0, dtype)).dtype


def dense_tensor(value: Any, name: str) -> Tensor:
    """An array or tensor as a contiguous tensor, whose memory native code can read as it is."""
    if isinstance(value, ArrayValue):
        try:
            return as_tensor(np.require(value, requirements=["C", "W", "A", "E"]))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} has the unsupported dtype {value.dtype.str}") from error
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor or an array, not {type(value).__name__}")
    if not value.is_cpu:
        raise InputError(f"{name} must be on the CPU, not on {value.device}")
    wraps = wraps_a_tensor(value)
    if wraps or value.layout != torch.strided or value.is_nested:
        raise InputError(f"{name} must be a plain dense tensor, not sparse, nested or wrapped")
    plain = value.detach().resolve_neg().contiguous()
    if plain.numel() and not _has_memory(plain):
        raise InputError(f"{name} has no memory of its own, as under vmap or after it was freed")
    return plain


def _has_memory(tensor: Tensor) -> bool:
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:
        return False
