"""PyTorch's dtypes and tensors as NumPy's."""

import numpy as np
import torch

from itc_mlir.dialects import types
from itc_mlir.dialects.types import Array, DType
from itc_mlir.importers.torch.symbols import Symbols
from itc_mlir.support.errors import UnsupportedError

_DTYPES = {
    torch.bool: types.BOOL,
    torch.uint8: types.U8,
    torch.uint16: types.U16,
    torch.int8: types.I8,
    torch.int16: types.I16,
    torch.int32: types.I32,
    torch.int64: types.I64,
    torch.float16: types.F16,
    torch.bfloat16: types.BF16,
    torch.float32: types.F32,
    torch.float64: types.F64,
}


def stored_dtype(dtype: torch.dtype) -> DType:
    """The dtype in which callers pass and receive such a tensor."""
    if dtype not in _DTYPES:
        raise UnsupportedError(f"{dtype} tensors are not supported")
    return _DTYPES[dtype]


def computed_dtype(dtype: torch.dtype) -> DType:
    """The dtype that holds such a tensor inside the model: half precision is widened."""
    return types.F32 if dtype in (torch.float16, torch.bfloat16) else stored_dtype(dtype)


def computed_array(tensor: torch.Tensor, copy: bool) -> Array:
    """The tensor's values in their computed dtype. Without `copy`, it may share their memory."""
    Symbols().shape(tensor)
    dtype = computed_dtype(tensor.dtype)
    plain = (tensor.detach().float() if dtype == types.F32 else tensor.detach()).cpu()
    # `numpy()` would mark the user's weight for good as one that NumPy may write to.
    return np.array(np.from_dlpack(plain.resolve_neg()), dtype, order="C", copy=copy or None)
