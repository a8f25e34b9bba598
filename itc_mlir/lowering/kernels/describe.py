"""Describes convolutions, pools and matrix products as layers over channels-last images."""

from dataclasses import replace
from math import prod

from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import (
    BF16,
    F32,
    FLOATS,
    HALVES,
    I4,
    I8,
    U8,
    U16,
    DType,
    Shape,
    dtype_of,
    shape_of,
)
from itc_mlir.lowering.kernels.builder import View
from itc_mlir.lowering.kernels.expression import Expression, members_of
from itc_mlir.lowering.kernels.general.copies import reshaped
from itc_mlir.lowering.kernels.image.byte_depthwise import (
    ByteDepthwiseLayer,
    byte_filters,
    suits_byte_dot,
)
from itc_mlir.lowering.kernels.image.channelwise import (
    Average,
    ChannelwiseLayer,
    Maximum,
    WeightedSum,
)
from itc_mlir.lowering.kernels.layer import POINTWISE, Geometry, RowLayer
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.arithmetic import (
    ByteProduct,
    FloatProduct,
    Product,
    float_product,
)
from itc_mlir.lowering.kernels.products.dense import DenseLayer
from itc_mlir.lowering.kernels.products.matrix_dot import MatrixProduct
from itc_mlir.lowering.kernels.products.packing import pack
from itc_mlir.lowering.kernels.products.paired import paired_product
from itc_mlir.lowering.kernels.products.varying import usual_geometry
from itc_mlir.lowering.scalar import identity_of
from itc_mlir.support.sizes import is_fixed
from itc_mlir.support.targets import Target
from itc_mlir.transforms.quantization.headroom import run_count

_LONGEST_BYTE_SUM = 2**31 // (255 * 128)
_LONGEST_WORD_SUM = 2**31 // (65535 * 128)


def is_layer(producer: Operation) -> bool:
    """Whether the op has a tuned kernel. Channel counts must be static, for vectorization."""
    match producer:
        case itc.WeightedOp() if not is_fixed(*shape_of(producer.weight)):
            return False
        case itc.MatmulOp() if itc.constant_value(producer.rhs) is None:
            return False
        case itc.PoolOp() if not is_fixed(shape_of(producer.input)[1]):
            return False
        case itc.PoolOp():
            return len(producer.size) <= 2 and dtype_of(producer.input) in (F32, U8, U16)
        case itc.WeightedOp() if dtype_of(producer.input) in (U8, U16):
            weights = shape_of(producer.weight)
            constant = itc.constant_value(producer.weight) is not None
            return constant and len(weights) <= 4 and prod(weights[1:]) <= _LONGEST_BYTE_SUM
        case itc.WeightedOp() if dtype_of(producer.weight) in HALVES:
            constant = all(itc.constant_value(x) is not None for x in producer.operands[1:])
            return constant and len(shape_of(producer.weight)) <= 4
        case itc.WeightedOp():
            return dtype_of(producer.input) == F32 and len(shape_of(producer.weight)) <= 4
    return isinstance(producer, itc.MatmulOp) and dtype_of(producer.lhs) == F32


def is_channelwise(op: Operation) -> bool:
    if not isinstance(op, itc.ConvOp):
        return isinstance(op, itc.PoolOp)
    filters = shape_of(op.weight)
    constant = all(itc.constant_value(operand) is not None for operand in op.operands[1:])
    dtype = dtype_of(op.input)
    fits = dtype != BF16 and (dtype != U16 or prod(filters[2:]) <= _LONGEST_WORD_SUM)
    return constant and fits and filters[:2] == (op.groups.value.data, 1) and filters[0] > 1


def channels_last(op: Operation, rank: int) -> Shape:
    windowed = isinstance(op, itc.ConvOp | itc.PoolOp)
    return (0, *range(2, rank), 1) if windowed else tuple(range(rank))


def in_two_axes(window: itc.Window) -> itc.Window:
    """Treat a 1D window as a 2D one, over an image that is one pixel wide."""
    if len(window.size) == 2:
        return window
    ones = {name: (*getattr(window, name), 1) for name in ("size", "stride", "dilation")}
    return replace(
        window, pad_before=(*window.pad_before, 0), pad_after=(*window.pad_after, 0), **ones
    )


def _geometry(op: Operation, flatten: bool) -> Geometry:
    def image(value: SSAValue) -> Shape:
        shape = shape_of(value)
        *pixels, channels = (shape[axis] for axis in channels_last(op, len(shape)))
        return (1, prod(pixels), 1, channels) if flatten else (*[*pixels, 1][:3], channels)

    if isinstance(op, itc.MatmulOp):
        *batch, rows, columns = shape_of(op.result)
        shared = prod(shape_of(op.rhs)[:-2]) == 1
        pixels = (1, prod(batch) * rows, 1) if shared else (prod(batch), rows, 1)
        return Geometry((*pixels, shape_of(op.lhs)[-1]), (*pixels, columns), POINTWISE)
    window = in_two_axes(op.window) if isinstance(op, itc.ConvOp | itc.PoolOp) else POINTWISE
    return Geometry(image(op.operands[0]), image(op.results[0]), window)


def layer_of(planner: KernelPlanner, op: Operation, flatten: bool) -> RowLayer:
    """With `flatten`, the image is one column of all the pixels."""
    producer = members_of(op)[0]
    geometry, dtype = _geometry(producer, flatten), dtype_of(producer.operands[0])
    order = channels_last(producer, len(shape_of(op.results[0])))
    epilogue = Expression.epilogue(planner, op).arranged(planner, order, geometry.output)
    kind, usual = producer.name.removeprefix("itc."), usual_geometry(planner.axes, geometry)
    if isinstance(producer, itc.MaxPoolOp):
        lowest = identity_of("max", dtype)
        return ChannelwiseLayer(
            kind, geometry, usual, dtype, lowest, epilogue, Maximum(dtype, lowest)
        )
    if isinstance(producer, itc.AvgPoolOp):
        counts = producer.divisors()
        divisors = View.constant(counts.reshape(len(counts), -1)).broadcast_to(geometry.output[1:3])
        return ChannelwiseLayer(kind, geometry, usual, dtype, 0, epilogue, Average(divisors))
    if isinstance(producer, itc.MatmulOp):
        packed = pack(planner, FloatProduct(), _matmul_weights(planner, producer, geometry), None)
        return DenseLayer(kind, geometry, usual, dtype, 0, epilogue, FloatProduct(), packed)
    assert isinstance(producer, itc.WeightedOp)
    return _weighted_layer(planner, producer, geometry, epilogue)


def _weighted_layer(
    planner: KernelPlanner, op: itc.WeightedOp, geometry: Geometry, epilogue: Expression
) -> RowLayer:
    dtype, zero_point, window = dtype_of(op.input), op.zero_point.value.data, geometry.window
    usual = usual_geometry(planner.axes, geometry)
    weights, bias = planner.view(op.weight), None if op.bias is None else planner.view(op.bias)
    filters = weights.in_shape(*weights.shape[:2], *window.size).permuted((0, 2, 3, 1))
    if is_channelwise(op):
        taps = filters.read()[..., 0].transpose(1, 2, 0)
        common = "depthwise", geometry, usual, dtype, zero_point, epilogue
        if suits_byte_dot(planner.target, dtype, window):
            words = byte_filters(planner.target, taps, zero_point, weights.buffer.name)
            return ByteDepthwiseLayer(*common, *words)
        sum_ = WeightedSum.of(dtype, taps, bias and bias.read(), zero_point, weights.buffer.name)
        return ChannelwiseLayer(*common, sum_)
    groups = op.groups.value.data if isinstance(op, itc.ConvOp) else 1
    runs, channels = run_count(op), filters.shape[0] // groups
    by_run = reshaped(planner, filters, (1, groups, channels, runs, filters[0].size // runs))
    product = _product(planner.target, dtype, zero_point, by_run)
    packed = pack(planner, product, by_run, bias, zero_point)
    # Without a window there is no padding, and layers that differ in their zero point share code.
    kind, fill = op.name.removeprefix("itc."), 0 if window == POINTWISE else zero_point
    return DenseLayer(kind, geometry, usual, dtype, fill, epilogue, product, packed)


def _product(target: Target, dtype: DType, zero_point: int, weights: View) -> Product:
    if dtype in FLOATS:
        return float_product(target, dtype, weights.dtype, weights.shape[-1])
    if target.pair_dot:
        return paired_product(target, dtype, zero_point, weights)
    is_matrix = target.matrix_dot and (dtype, weights.dtype) == (U8, I8)
    kind = MatrixProduct if is_matrix else ByteProduct
    return kind(target, dtype, weights.dtype == I4)


def _matmul_weights(planner: KernelPlanner, op: itc.MatmulOp, geometry: Geometry) -> View:
    (batch, _, _, depth), columns = geometry.input, geometry.output[3]
    rhs = planner.view(op.rhs)
    if batch != 1:
        rhs = rhs.broadcast_to((*shape_of(op.result)[:-2], depth, columns))
    return reshaped(planner, rhs, (batch, 1, 1, depth, columns)).permuted((0, 1, 4, 2, 3))
