"""PyTorch's tensors as NumPy's arrays, with neither torch nor xDSL imported."""

import sys
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray


def as_array(value: Any) -> NDArray[Any]:
    """The elements of an array, a scalar or a PyTorch tensor, shared where that is possible."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    if str(value.dtype) == "torch.bfloat16":
        bits = value.detach().resolve_neg().view(sys.modules["torch"].int16)
        return bits.numpy(force=True).view(bfloat16)
    return value.numpy(force=True)
