"""Describes `itc` ops as layers, and decides which of them run together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np
from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I4, U8, U16, Shape, dtype_of, shape_of
from itc_mlir.lowering.kernels.builder import View
from itc_mlir.lowering.kernels.expression import Expression, allocate_output, members_of
from itc_mlir.lowering.kernels.general.copies import reshaped
from itc_mlir.lowering.kernels.image.channelwise import (
    Average,
    ChannelwiseLayer,
    Maximum,
    WeightedSum,
)
from itc_mlir.lowering.kernels.image.dense import DenseLayer
from itc_mlir.lowering.kernels.image.drivers import run_by_rows, run_dense
from itc_mlir.lowering.kernels.image.layer import POINTWISE, Geometry, Layer
from itc_mlir.lowering.kernels.image.packing import pack
from itc_mlir.lowering.kernels.image.products import ByteProduct, FloatProduct
from itc_mlir.lowering.kernels.program import ProgramBuilder
from itc_mlir.lowering.scalar import identity_of

_LONGEST_BYTE_SUM = 2**31 // (255 * 128)
_LEAST_FUSED_ROWS_PER_THREAD = 6
_LEAST_FUSED_WIDTH = 10


def is_layer(producer: Operation) -> bool:
    match producer:
        case itc.PoolOp():
            return len(producer.size) <= 2 and dtype_of(producer.input) in (F32, U8, U16)
        case itc.WeightedOp() if dtype_of(producer.input) in (U8, U16):
            weights = shape_of(producer.weight)
            constant = itc.constant_value(producer.weight) is not None
            return constant and len(weights) <= 4 and prod(weights[1:]) <= _LONGEST_BYTE_SUM
        case itc.WeightedOp():
            return dtype_of(producer.input) == F32 and len(shape_of(producer.weight)) <= 4
    return isinstance(producer, itc.MatmulOp) and dtype_of(producer.lhs) == F32


def chain_from(program: ProgramBuilder, op: Operation) -> list[Operation]:
    """The ops from `op` on that make one kernel: perhaps an elementwise op, then layers."""
    chain = [op]
    while (reader := _next_layer_reading(chain[-1])) is not None:
        if not _runs_with(program, members_of(chain[-1])[0], members_of(reader)[0]):
            break
        chain.append(reader)
    return chain if is_layer(members_of(chain[-1])[0]) else []


def lower_chain(program: ProgramBuilder, chain: Sequence[Operation]) -> None:
    ops = [op for op in chain if is_layer(members_of(op)[0])]
    first, last = members_of(ops[0])[0], ops[-1]
    flatten = len(chain) == 1 and _is_matrix_product(program, first)
    layers = [_layer(program, op, flatten) for op in ops]
    if ops[0] is chain[0]:
        view = program.view(first.operands[0])
        if isinstance(first, itc.MatmulOp):
            view = view.broadcast_to((*shape_of(first.result)[:-1], view.shape[-1]))
        image = Expression.reading(first.operands[0], view)
    else:
        image = Expression.prologue(program, chain[0])
    rank = len(next(iter(image.views.values())).shape)
    image = image.arranged(program, _channels_last(first, rank), layers[0].geometry.input)
    order = _channels_last(first, len(shape_of(last.results[0])))
    output = allocate_output(program, last, order, layers[-1].geometry.output)
    match layers:
        case [DenseLayer() as layer]:
            run_dense(program, layer, image, output)
        case _:
            run_by_rows(program, layers, image, output)


def _next_layer_reading(op: Operation) -> Operation | None:
    """The next op that computes anything, if it is a layer and the only reader of `op`."""
    following = next(_computing_ops_after(op), None)
    if following is None or len(op.results) != 1 or not op.results[0].has_one_use():
        return None
    producer = members_of(following)[0]
    reads = isinstance(producer, itc.ConvOp | itc.PoolOp) and producer.input is op.results[0]
    return following if reads and is_layer(producer) and has_elements(following) else None


def has_elements(op: Operation) -> bool:
    return all(0 not in shape_of(value) for value in (*itc.inputs_of(op), *op.results))


def _computing_ops_after(op: Operation) -> Iterator[Operation]:
    following = op.next_op
    while following is not None:
        if not isinstance(following, itc.ParameterOp | itc.ConstantOp | arith.ConstantOp):
            yield following
        following = following.next_op


def _runs_with(program: ProgramBuilder, before: Operation, after: Operation) -> bool:
    """Whether `before` should produce its rows as `after` needs them."""
    assert isinstance(after, itc.ConvOp | itc.PoolOp)
    if isinstance(before, itc.ElementwiseOp):
        return before.fusable and prod(after.window.size) > 1
    if not isinstance(before, itc.ConvOp | itc.PoolOp) or not is_layer(before):
        return False
    if _is_channelwise(before) == _is_channelwise(after) or len(after.window.size) != 2:
        return False
    dense = after if _is_channelwise(before) else before
    assert isinstance(dense, itc.ConvOp)
    if dense is after and prod(after.window.size) > 1:
        return False
    # Every row reads all the weights again, and makes its own tiles.
    weight_bytes = prod(shape_of(dense.weight)) * dtype_of(dense.weight).itemsize
    batch, _, height, width = shape_of(dense.result)
    return (
        weight_bytes <= program.target.l2_bytes // 4
        and width >= _LEAST_FUSED_WIDTH
        and batch * height >= _LEAST_FUSED_ROWS_PER_THREAD * program.threads
    )


def _is_channelwise(op: Operation) -> bool:
    if not isinstance(op, itc.ConvOp):
        return isinstance(op, itc.PoolOp)
    filters = shape_of(op.weight)
    constant = all(itc.constant_value(operand) is not None for operand in op.operands[1:])
    short = dtype_of(op.input) != U16 or prod(filters[2:]) <= 256
    return constant and short and filters[:2] == (op.groups.value.data, 1) and filters[0] > 1


def _is_matrix_product(program: ProgramBuilder, op: Operation) -> bool:
    """Whether all pixels can be seen as the rows of one matrix, which tiles divide most evenly."""
    if not isinstance(op, itc.ConvOp):
        return not isinstance(op, itc.PoolOp)
    image = program.view(op.input).permuted(_channels_last(op, len(shape_of(op.input))))
    flat = image.reshaped((prod(image.shape[:-1]), image.shape[-1]))
    return _in_two_axes(op.window) == POINTWISE and flat is not None and not _is_channelwise(op)


def _channels_last(op: Operation, rank: int) -> Shape:
    return (
        (0, *range(2, rank), 1) if isinstance(op, itc.ConvOp | itc.PoolOp) else tuple(range(rank))
    )


def _in_two_axes(window: itc.Window) -> itc.Window:
    """A sequence is an image one pixel wide."""
    if len(window.size) == 2:
        return window
    ones = {name: (*getattr(window, name), 1) for name in ("size", "stride", "dilation")}
    return replace(
        window, pad_before=(*window.pad_before, 0), pad_after=(*window.pad_after, 0), **ones
    )


def _geometry(op: Operation, flatten: bool) -> Geometry:
    def image(value: SSAValue) -> Shape:
        shape = shape_of(value)
        *pixels, channels = (shape[axis] for axis in _channels_last(op, len(shape)))
        return (1, prod(pixels), 1, channels) if flatten else (*[*pixels, 1][:3], channels)

    if isinstance(op, itc.MatmulOp):
        *batch, rows, columns = shape_of(op.result)
        shared = prod(shape_of(op.rhs)[:-2]) == 1
        pixels = (1, prod(batch) * rows, 1) if shared else (prod(batch), rows, 1)
        return Geometry((*pixels, shape_of(op.lhs)[-1]), (*pixels, columns), POINTWISE)
    window = _in_two_axes(op.window) if isinstance(op, itc.ConvOp | itc.PoolOp) else POINTWISE
    return Geometry(image(op.operands[0]), image(op.results[0]), window)


def _layer(program: ProgramBuilder, op: Operation, flatten: bool) -> Layer:
    producer = members_of(op)[0]
    geometry, dtype = _geometry(producer, flatten), dtype_of(producer.operands[0])
    order = _channels_last(producer, len(shape_of(op.results[0])))
    epilogue = Expression.epilogue(program, op).arranged(program, order, geometry.output)
    kind = producer.name.removeprefix("itc.")
    if isinstance(producer, itc.MaxPoolOp):
        lowest = identity_of("max", dtype)
        return ChannelwiseLayer(kind, geometry, dtype, lowest, epilogue, Maximum(dtype, lowest))
    if isinstance(producer, itc.AvgPoolOp):
        divisors = View.constant(producer.divisors().reshape(geometry.output[1:3]))
        return ChannelwiseLayer(kind, geometry, dtype, 0, epilogue, Average(divisors))
    if isinstance(producer, itc.MatmulOp):
        packed = pack(program, FloatProduct(), _matmul_weights(program, producer, geometry), None)
        words = packed.words.broadcast_to((geometry.output[0], *packed.words.shape[1:]))
        return DenseLayer(
            kind, geometry, dtype, 0, epilogue, FloatProduct(), replace(packed, words=words)
        )
    assert isinstance(producer, itc.WeightedOp)
    return _weighted_layer(program, producer, geometry, epilogue)


def _weighted_layer(
    program: ProgramBuilder, op: itc.WeightedOp, geometry: Geometry, epilogue: Expression
) -> Layer:
    dtype, zero_point, window = dtype_of(op.input), op.zero_point.value.data, geometry.window
    weights, bias = program.view(op.weight), None if op.bias is None else program.view(op.bias)
    filters = weights.in_shape(*weights.shape[:2], *window.size).permuted((0, 2, 3, 1))
    if _is_channelwise(op):
        taps = np.asarray(filters.array)[..., 0].transpose(1, 2, 0)
        sum_ = WeightedSum.of(dtype, taps, bias and bias.array, zero_point, weights.buffer.name)
        return ChannelwiseLayer("depthwise", geometry, dtype, zero_point, epilogue, sum_)
    groups = op.groups.value.data if isinstance(op, itc.ConvOp) else 1
    contiguous = groups == 1 and window.dilation[1] == 1
    runs, channels = window.size[0] if contiguous else prod(window.size), filters.shape[0] // groups
    shape = (1, groups, channels, runs, prod(filters.shape[1:]) // runs)
    product = (
        FloatProduct()
        if dtype == F32
        else ByteProduct(program.target, dtype, zero_point, weights.dtype == I4)
    )
    packed = pack(program, product, reshaped(program, filters, shape), bias)
    words = packed.words.broadcast_to((geometry.output[0], *packed.words.shape[1:]))
    kind = op.name.removeprefix("itc.")
    return DenseLayer(
        kind, geometry, dtype, zero_point, epilogue, product, replace(packed, words=words)
    )


def _matmul_weights(program: ProgramBuilder, op: itc.MatmulOp, geometry: Geometry) -> View:
    (batch, _, _, depth), columns = geometry.input, geometry.output[3]
    rhs = program.view(op.rhs)
    if batch > 1:
        rhs = rhs.broadcast_to((*shape_of(op.result)[:-2], depth, columns))
    return reshaped(program, rhs, (batch, 1, 1, depth, columns)).permuted((0, 1, 4, 2, 3))
