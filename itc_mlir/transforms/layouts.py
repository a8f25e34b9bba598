"""Chooses the order of each result's axes in memory."""

from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc
from itc_mlir.dialects.strided import Strided, ViewOp
from itc_mlir.dialects.types import Shape, shape_of
from itc_mlir.support.sizes import magnitude
from itc_mlir.transforms.driver import function_blocks
from itc_mlir.transforms.values import readers

_WINDOWED = itc.ConvOp | itc.PoolOp | itc.AdaptiveAvgPoolOp
_FOLLOWERS = itc.ElementwiseOp | itc.PadOp | itc.ConcatOp | itc.GatherOp | itc.ReduceOp
_ROW_READERS = (
    itc.LinearOp
    | itc.GroupedLinearOp
    | itc.MatmulOp
    | itc.AttentionOp
    | itc.PackedAttentionOp
    | itc.CachedAttentionOp
    | itc.RowNormOp
    | itc.GroupwiseOp
)
_CONSTANTS = itc.ConstantOp | itc.ParameterOp

ViewStrides = dict[SSAValue, Strided]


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
                    view = _strided(member.input, views).after(member)
                    views[member.result] = view or Strided.dense(shape_of(member.result))
                elif _stores_one_result(member):
                    itc.set_layout(member, _choose(member, views))


def _stores_one_result(op: Operation) -> bool:
    return isinstance(op, itc.ItcOp) and len(op.results) == 1 and not isinstance(op, _CONSTANTS)


def _choose(op: Operation, views: ViewStrides) -> Shape:
    (result,) = op.results
    producer = op.producer if isinstance(op, itc.FusedOp) else op
    rank, users = len(shape_of(result)), list(readers(result))
    row_major, follows = tuple(range(rank)), isinstance(producer, _FOLLOWERS)
    feeds_window = any(_reads_pixels(user, result) for user in users)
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


def _reads_pixels(op: Operation, value: SSAValue) -> bool:
    if isinstance(op, itc.GroupwiseOp):
        return op.along == 1 and op.input is value
    return isinstance(op, _WINDOWED) and op.input is value


def _order_of_main_input(op: Operation, producer: Operation, views: ViewStrides) -> Shape:
    """The order of the largest input that is computed and has the result's rank."""
    rank = len(shape_of(op.results[0]))
    inputs = [producer.input] if isinstance(producer, itc.GatherOp) else itc.inputs_of(op)
    candidates = [
        _stored_axes(value, views)
        for value in inputs
        if len(shape_of(value)) == rank and not isinstance(value.owner, _CONSTANTS)
    ]
    axes = list(max(candidates, key=lambda extents: magnitude(prod(extents.values())), default={}))
    # Unit and broadcast axes could go anywhere, so prefer an order that kernels know.
    for usual in (tuple(range(rank)), _channels_last(rank)):
        if [axis for axis in usual if axis in axes] == axes:
            return usual
    return (*(axis for axis in range(rank) if axis not in axes), *axes)


def _stored_axes(value: SSAValue, views: ViewStrides) -> dict[int, int]:
    """The extent of each axis that takes memory, from outermost to innermost."""
    stored = _strided(value, views).unbroadcast()
    return {axis: stored.shape[axis] for axis in stored.layout if stored.shape[axis] not in (0, 1)}


def _strided(value: SSAValue, views: ViewStrides) -> Strided:
    return views.get(value) or Strided.dense(shape_of(value), itc.layout_of(value))


def _channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))
