"""Decides which neighbouring ops run as one kernel, and lowers them."""

from collections.abc import Sequence
from math import prod

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.tiling import tiling_of
from itc_mlir.dialects.types import dtype_of, shape_of
from itc_mlir.lowering.kernels.builder import View
from itc_mlir.lowering.kernels.describe import (
    channels_last,
    in_two_axes,
    is_channelwise,
    is_layer,
    layer_of,
)
from itc_mlir.lowering.kernels.expression import (
    Expression,
    allocate_output,
    has_elements,
    members_of,
)
from itc_mlir.lowering.kernels.general.copies import with_dense_rows
from itc_mlir.lowering.kernels.image.rows import run_by_rows
from itc_mlir.lowering.kernels.layer import POINTWISE
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.bands import run_dense
from itc_mlir.lowering.kernels.products.dense import DenseLayer

_LEAST_ROWS_PER_THREAD = 6
_LEAST_WIDTH = 10


def chain_from(planner: KernelPlanner, op: Operation) -> list[Operation]:
    """The ops from `op` on that make one kernel: perhaps an elementwise op, then layers."""
    chain, producers = [op], [members_of(op)[0]]
    while (reader := _next_layer_reading(chain[-1])) is not None:
        if not _extends(planner, producers, members_of(reader)[0]):
            break
        chain.append(reader)
        producers.append(members_of(reader)[0])
    return chain if is_layer(producers[-1]) else []


def lower_chain(planner: KernelPlanner, chain: Sequence[Operation]) -> None:
    ops = [op for op in chain if is_layer(members_of(op)[0])]
    first, last = members_of(ops[0])[0], ops[-1]
    flatten = len(chain) == 1 and _is_matrix_product(planner, first)
    layers = [layer_of(planner, op, flatten) for op in ops]
    source = first.operands[0]
    if ops[0] is not chain[0]:
        image = Expression.prologue(planner, chain[0])
    elif isinstance(first, itc.MatmulOp):
        every_batch = (*shape_of(first.result)[:-1], shape_of(source)[-1])
        image = Expression.reading(source, planner.view(source).broadcast_to(every_batch))
    else:
        image = Expression.reading(source, planner.view(source))
    order = channels_last(first, len(shape_of(last.results[0])))
    image = image.arranged(planner, order, layers[0].geometry.input)
    if layers[0].geometry.input[3] >= planner.target.lanes:
        # Staging would gather each vector of a channels-first image.
        image = image.mapped(lambda v: with_dense_rows(planner, v) if _is_planar(v) else v)
    output = allocate_output(planner, last, order, layers[-1].geometry.output)
    match layers:
        case [DenseLayer() as layer]:
            run_dense(planner, layer, image, output, planner.tiled_by_hand.pop(first, None))
        case _:
            run_by_rows(planner, layers, image, output)


def _is_planar(view: View) -> bool:
    return 0 not in view.strides[1::2] and view.strides[3] != 1 and view.dtype.itemsize == 4


def _next_layer_reading(op: Operation) -> Operation | None:
    """The next op that computes anything, if it is a layer and the only reader of `op`."""
    following = op.next_op
    while isinstance(following, itc.ParameterOp | itc.ConstantOp):
        following = following.next_op
    if following is None or len(op.results) != 1 or not op.results[0].has_one_use():
        return None
    producer = members_of(following)[0]
    reads = isinstance(producer, itc.ConvOp | itc.PoolOp) and producer.input is op.results[0]
    return following if reads and is_layer(producer) and has_elements(following) else None


def _extends(planner: KernelPlanner, chain: Sequence[Operation], after: Operation) -> bool:
    """Whether to fuse `after` into the chain, which then computes rows on demand.

    A chain has one depthwise or pooling layer, and the dense layers just before and after it. A
    longer chain would increase the overlap of rows that two threads both compute.
    """
    assert isinstance(after, itc.ConvOp | itc.PoolOp)
    before = chain[-1]
    if any(map(tiling_of, (before, after))) and not isinstance(before, itc.ElementwiseOp):
        return False
    if isinstance(before, itc.ElementwiseOp):
        return before.fusable and prod(after.window.size) > 1
    if not isinstance(before, itc.ConvOp | itc.PoolOp) or not is_layer(before):
        return False
    if is_channelwise(after):
        return not any(map(is_channelwise, chain)) and _runs_well_by_rows(planner, before)
    pointwise = prod(after.window.size) == 1
    return is_channelwise(before) and pointwise and _runs_well_by_rows(planner, after)


def _runs_well_by_rows(planner: KernelPlanner, dense: Operation) -> bool:
    """Every row reads all the weights again, and is tiled by itself."""
    weight, shape = dense.operands[1], planner.axes.typical_shape(shape_of(dense.results[0]))
    return (
        len(shape) == 4
        and prod(shape_of(weight)) * dtype_of(weight).itemsize <= planner.target.l2_bytes // 4
        and shape[3] >= _LEAST_WIDTH
        and shape[0] * shape[2] >= _LEAST_ROWS_PER_THREAD * planner.threads
    )


def _is_matrix_product(planner: KernelPlanner, op: Operation) -> bool:
    """Whether all pixels can be seen as the rows of one matrix, which tiles divide most evenly."""
    if not isinstance(op, itc.ConvOp):
        return not isinstance(op, itc.PoolOp)
    image = planner.view(op.input).permuted(channels_last(op, len(shape_of(op.input))))
    flat = image.reshaped((prod(image.shape[:-1]), image.shape[-1]))
    return in_two_axes(op.window) == POINTWISE and flat is not None and not is_channelwise(op)
