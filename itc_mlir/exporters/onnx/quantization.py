"""QuantizeLinear and DequantizeLinear."""

from math import prod
from typing import Any

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.types import F32, Array, Shape, shape_of
from itc_mlir.exporters.onnx.builder import OnnxBuilder, Tensor, translate
from itc_mlir.support.hadamard import hadamard
from itc_mlir.transforms.handover.encoding import Encoding
from itc_mlir.transforms.handover.grids import encoding_of, fitted


def round_trip(b: OnnxBuilder, x: Tensor, shape: Shape, encoding: Encoding) -> Tensor:
    operands, attributes = _grid(b, shape, encoding)
    integers = b("QuantizeLinear", x, *operands, **attributes)
    return b("DequantizeLinear", integers, *operands, **attributes)


def dequantized_weight(b: OnnxBuilder, name: Tensor, array: Array, encoding: Encoding) -> Tensor:
    """The integers take the weight's name."""
    b.initializers[name] = np.asarray(fitted(encoding, array.shape, name).integers(array))
    operands, attributes = _grid(b, array.shape, encoding)
    return b("DequantizeLinear", name, *operands, **attributes)


@translate.register
def _scaled(op: itc.ScaledOp, b: OnnxBuilder, x: Tensor, *_: Tensor) -> Tensor:
    operands, attributes = _grid(b, shape_of(op.input), encoding_of(op))
    op_type = "QuantizeLinear" if isinstance(op, itc.QuantizeOp) else "DequantizeLinear"
    return b(op_type, x, *operands, **attributes)


def _grid(b: OnnxBuilder, shape: Shape, encoding: Encoding) -> tuple[list[Tensor], dict[str, Any]]:
    if encoding.bits != 8 or encoding.block:
        feature = "scales per block" if encoding.block else f"{encoding.bits}-bit integers"
        b.require_opset(21, feature)
    scale, zero_point, block, axis = fitted(encoding, shape, "a tensor")
    if block and axis is not None:
        whole = with_extent(shape, axis, scale.shape[axis])
        scale, zero_point = np.broadcast_to(scale, whole), np.broadcast_to(zero_point, whole)
    elif axis is not None:
        scale, zero_point = scale.reshape(-1), zero_point.reshape(-1)
    operands = [b.constant(scale, F32, "scale"), b.constant(zero_point, zero_point.dtype, "zero")]
    return operands, {"axis": axis, "block_size": block}


@translate.register
def _hadamard(op: itc.HadamardOp, b: OnnxBuilder, x: Tensor, gain: Tensor) -> Tensor:
    shape, axis, size = shape_of(op.input), op.along, op.group.value.data
    column = b("Reshape", gain, b.constant([-1, size, 1]))
    groups = b("Reshape", x, b.sizes([*op.split_shape[: axis + 2], prod(shape[axis + 1 :])]))
    mixed = b("MatMul", b.constant(hadamard(size), F32), b("Mul", groups, column))
    return b("Reshape", mixed, b.sizes(shape))
