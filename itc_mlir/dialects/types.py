"""Tensor types as shapes and NumPy dtypes. In `itc`, signless integers are signed."""

from collections.abc import Iterable
from typing import Any, cast

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray
from xdsl.dialects.builtin import (
    IndexType,
    IntegerType,
    MemRefType,
    Signedness,
    TensorType,
    bf16,
    f16,
    f32,
    f64,
)
from xdsl.ir import Attribute, SSAValue
from xdsl.utils.exceptions import VerifyException

from itc_mlir.dialects.dims import DimsAttr, split_shape
from itc_mlir.support.sizes import Dim

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[Dim, ...]

BOOL = np.dtype(np.bool_)
I4, U4 = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)
I8, U8 = np.dtype(np.int8), np.dtype(np.uint8)
I16, U16 = np.dtype(np.int16), np.dtype(np.uint16)
I32, U32 = np.dtype(np.int32), np.dtype(np.uint32)
I64, U64 = np.dtype(np.int64), np.dtype(np.uint64)
F16, BF16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)

SIGNED = (I4, I8, I16, I32, I64)
UNSIGNED = (U4, U8, U16, U32, U64)
INTEGERS = SIGNED + UNSIGNED
HALVES = (F16, BF16)
FLOATS = (*HALVES, F32, F64)

_ELEMENT_TYPES: dict[DType, Attribute] = {
    BOOL: IntegerType(1),
    **dict(zip(FLOATS, (f16, bf16, f32, f64), strict=True)),
    **{dtype: IntegerType(ml_dtypes.iinfo(dtype).bits) for dtype in SIGNED},
    **{dtype: IntegerType(ml_dtypes.iinfo(dtype).bits, Signedness.UNSIGNED) for dtype in UNSIGNED},
}
_DTYPES = {element: dtype for dtype, element in _ELEMENT_TYPES.items()} | {IndexType(): I64}


def element_type(dtype: DTypeLike) -> Attribute:
    if np.dtype(dtype) not in _ELEMENT_TYPES:
        raise VerifyException(f"{np.dtype(dtype)} elements are not supported")
    return _ELEMENT_TYPES[np.dtype(dtype)]


def tensor_type(shape: Iterable[Dim], dtype: DTypeLike) -> TensorType:
    return tensor_of_elements(shape, element_type(dtype))


def tensor_of_elements(shape: Iterable[Dim], element: Attribute) -> TensorType:
    return TensorType(element, *split_shape(shape))


def memref_type(shape: Iterable[Dim], element: Attribute) -> MemRefType:
    """A memref has no encoding, so sizes that vary stand in the place of its memory space."""
    extents, dims = split_shape(shape)
    return MemRefType(element, extents, memory_space=dims)


def shape_of(value: SSAValue | Attribute) -> Shape:
    """The shape of a tensor, memref, vector or scalar, given as a value or as a type."""
    type_ = cast(TensorType, value.type if isinstance(value, SSAValue) else value)
    if (dims := dims_of(type_)) is not None:
        return dims.data
    return type_.get_shape() if hasattr(type_, "get_shape") else ()


def element_of(value: SSAValue | Attribute) -> Attribute:
    """The type of a scalar, or of a container's elements."""
    type_ = value.type if isinstance(value, SSAValue) else value
    return getattr(type_, "element_type", type_)


def dims_of(type_: Attribute) -> DimsAttr | None:
    dims = getattr(type_, "encoding", None) or getattr(type_, "memory_space", None)
    return dims if isinstance(dims, DimsAttr) else None


def dtype_of(value: SSAValue | Attribute) -> DType:
    """The dtype of a scalar or of a container's elements, given as a value or as a type."""
    if (element := element_of(value)) not in _DTYPES:
        raise VerifyException(f"{element} elements are not supported")
    return _DTYPES[element]


def integer_range(dtype: DType) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)
    return int(limits.min), int(limits.max)


def storage_dtype(dtype: DType) -> DType:
    """The dtype that holds one element in memory: 4-bit values take a byte until packed."""
    return {I4: I8, U4: U8}.get(dtype, dtype)
