"""Chooses the order of each result's axes in memory."""

from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import Shape, shape_of
from itc_mlir.transforms.driver import function_blocks
from itc_mlir.transforms.values import ViewOp, readers, reshaped_strides, with_rank

_WINDOWED = itc.ConvOp | itc.PoolOp | itc.AdaptiveAvgPoolOp
_FOLLOWERS = itc.ElementwiseOp | itc.PadOp | itc.ConcatOp | itc.GatherOp | itc.ReduceOp
_ROW_READERS = (
    itc.LinearOp
    | itc.GroupedLinearOp
    | itc.MatmulOp
    | itc.AttentionOp
    | itc.CachedAttentionOp
    | itc.RowNormOp
    | itc.DynamicQuantizeOp
)
_CONSTANTS = itc.ConstantOp | itc.ParameterOp

ViewStrides = dict[SSAValue, Shape]


@dataclass(frozen=True)
class AssignLayouts(ModulePass):
    """Annotate results with the order of their axes in memory, as `itc.layout`.

    Convolutions, pools and their inputs are channels-last. A result that is only transposed is
    stored so that the transpose is free. Elementwise ops follow their main input.
    """

    name = "assign-layouts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in function_blocks(op):
            views: ViewStrides = {}
            for member in block.ops:
                if isinstance(member, ViewOp):
                    views[member.result] = _view_strides(member, views)
                elif _stores_one_result(member):
                    itc.set_layout(member, _choose(member, views))


def _stores_one_result(op: Operation) -> bool:
    return isinstance(op, itc.ItcOp) and len(op.results) == 1 and not isinstance(op, _CONSTANTS)


def _choose(op: Operation, views: ViewStrides) -> Shape:
    (result,) = op.results
    producer = op.producer if isinstance(op, itc.FusedOp) else op
    rank, users = len(shape_of(result)), list(readers(result))
    row_major, follows = tuple(range(rank)), isinstance(producer, _FOLLOWERS)
    feeds_window = any(isinstance(u, _WINDOWED) and u.input is result for u in users)
    if isinstance(producer, _WINDOWED) or (follows and feeds_window):
        return _channels_last(rank)
    if len(users) == 1 and isinstance(users[0], itc.TransposeOp):
        order = users[0].permutation.get_values()
        if order[-1:] == row_major[-1:]:
            return order
    if not follows or all(isinstance(user, ReturnOp) for user in users):
        return row_major
    order = _order_of_main_input(op, producer, views)
    needs_rows = any(isinstance(user, _ROW_READERS) for user in users)
    return row_major if needs_rows and order[-1:] != row_major[-1:] else order


def _order_of_main_input(op: Operation, producer: Operation, views: ViewStrides) -> Shape:
    """The order of the largest input that is computed and has the result's rank."""
    rank = len(shape_of(op.results[0]))
    inputs = [producer.input] if isinstance(producer, itc.GatherOp) else itc.inputs_of(op)
    candidates = [
        _stored_axes(value, views)
        for value in inputs
        if len(shape_of(value)) == rank and not isinstance(value.owner, _CONSTANTS)
    ]
    axes = list(max(candidates, key=lambda extents: prod(extents.values()), default={}))
    # Unit and broadcast axes could go anywhere, so prefer an order that kernels know.
    for usual in (tuple(range(rank)), _channels_last(rank)):
        if [axis for axis in usual if axis in axes] == axes:
            return usual
    return (*(axis for axis in range(rank) if axis not in axes), *axes)


def _stored_axes(value: SSAValue, views: ViewStrides) -> dict[int, int]:
    """The extent of each axis that takes memory, from outermost to innermost."""
    shape, strides = shape_of(value), _strides(value, views)
    axes = [axis for axis, extent in enumerate(shape) if extent > 1 and strides[axis]]
    return {axis: shape[axis] for axis in sorted(axes, key=lambda axis: -strides[axis])}


def _view_strides(op: ViewOp, views: ViewStrides) -> Shape:
    before, after, strides = shape_of(op.input), shape_of(op.result), _strides(op.input, views)
    match op:
        case itc.TransposeOp():
            return tuple(strides[axis] for axis in op.permutation.get_values())
        case itc.SliceOp():
            return tuple(stride * step for stride, step in zip(strides, op.steps, strict=True))
        case itc.BroadcastOp():
            axes = zip(with_rank(before, len(after)), with_rank(strides, len(after)), strict=True)
            return tuple(stride if extent > 1 else 0 for extent, stride in axes)
        case itc.ReshapeOp():
            copied = _dense_strides(after, tuple(range(len(after))))
            return reshaped_strides(before, strides, after) or copied


def _strides(value: SSAValue, views: ViewStrides) -> Shape:
    return views.get(value) or _dense_strides(shape_of(value), itc.layout_of(value))


def _dense_strides(shape: Shape, order: Shape) -> Shape:
    inside = (order[order.index(axis) + 1 :] for axis in range(len(shape)))
    return tuple(prod(shape[axis] for axis in axes) for axes in inside)


def _channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))
