"""Moves broadcasts toward the ops that do them for free, so that work is done on small tensors."""

from xdsl.ir import SSAValue

from itc_mlir.dialects.itc import (
    BroadcastOp,
    ElementwiseOp,
    GatherOp,
    MatmulOp,
    ReshapeOp,
    RotaryOp,
    ScaledOp,
    SliceOp,
    TransposeOp,
    constant_value,
)
from itc_mlir.dialects.itc.base import broadcast_shape
from itc_mlir.dialects.strided import Strided
from itc_mlir.dialects.types import Shape, shape_of
from itc_mlir.transforms.driver import Rule
from itc_mlir.transforms.values import (
    broadcast,
    derived,
    made_by,
    reshaped,
    size_of,
    with_operands,
    with_rank,
    without_repeats,
)


def essential_shape(value: SSAValue) -> Shape:
    """The value's shape, with extent 1 along the axes where it is known to repeat."""
    if source := made_by(value, BroadcastOp):
        return with_rank(shape_of(source.input), len(shape_of(value)))
    array = constant_value(value)
    return shape_of(value) if array is None else without_repeats(array).shape


def essence(value: SSAValue) -> SSAValue:
    """A value that broadcasts to `value`, and has `essential_shape` but for leading ones."""
    if source := made_by(value, BroadcastOp):
        return source.input
    array = constant_value(value)
    if array is None or (smaller := without_repeats(array)).shape == array.shape:
        return value
    return derived(smaller, value, "distinct")


def merge_broadcasts(op: BroadcastOp) -> SSAValue | None:
    if inner := made_by(op.input, BroadcastOp):
        return broadcast(inner.input, shape_of(op.result))
    only_adds_axes = size_of(op.input) == size_of(op.result) != 0
    return reshaped(op.input, shape_of(op.result)) if only_adds_axes else None


def sink_below_elementwise(op: ElementwiseOp) -> SSAValue | None:
    """`f(broadcast(x), y)` to `broadcast(f(x, y))`. A constant that repeats counts as broadcast."""
    shape = shape_of(op.results[0])
    if isinstance(op, ScaledOp) or 0 in shape:
        return None
    if any(made_by(operand, BroadcastOp) for operand in op.operands):
        operands = [essence(v) if made_by(v, BroadcastOp) else v for v in op.operands]
    elif any(shape_of(v) == shape and constant_value(v) is None for v in op.operands):
        return None
    elif broadcast_shape(*map(essential_shape, op.operands)) != shape:
        operands = [essence(operand) for operand in op.operands]
    else:
        return None
    return broadcast(with_operands(op, operands), shape)


def sink_below_view(op: ReshapeOp | TransposeOp | SliceOp) -> SSAValue | None:
    source, target = made_by(op.input, BroadcastOp), shape_of(op.result)
    if source is None or 0 in target:
        return None
    small = essential_shape(op.input)
    if isinstance(op, ReshapeOp):
        view = Strided.dense(small).broadcast_to(shape_of(op.input)).reshaped(target)
        return view and broadcast(reshaped(source.input, view.unbroadcast().shape), target)
    value = reshaped(source.input, small)
    if isinstance(op, TransposeOp):
        return broadcast(with_operands(op, [value]), target)
    start = tuple(0 if n == 1 else at for at, n in zip(op.start.get_values(), small, strict=True))
    shape = tuple(1 if n == 1 else extent for n, extent in zip(small, target, strict=True))
    return broadcast(SliceOp(value, start, shape, op.steps).result, target)


def sink_below_gather(op: GatherOp) -> SSAValue | None:
    """Look up each repeated index once."""
    small = essential_shape(op.indices)
    if small == shape_of(op.indices) or not size_of(op.result):
        return None
    gathered = with_operands(op, [op.input, reshaped(essence(op.indices), small)])
    return broadcast(gathered, shape_of(op.result))


def drop_batch_broadcast(op: MatmulOp) -> SSAValue | None:
    operands = [
        source.input
        if (source := made_by(operand, BroadcastOp))
        and shape_of(source.input)[-2:] == shape_of(operand)[-2:]
        else operand
        for operand in op.operands
    ]
    if operands == list(op.operands):
        return None
    return broadcast(with_operands(op, operands), shape_of(op.result))


def drop_angle_broadcast(op: RotaryOp) -> SSAValue | None:
    angles = [essence(v) if made_by(v, BroadcastOp) else v for v in (op.cos, op.sin)]
    return None if angles == [op.cos, op.sin] else with_operands(op, [op.input, *angles])


RULES: list[Rule] = [
    merge_broadcasts,
    sink_below_elementwise,
    sink_below_view,
    sink_below_gather,
    drop_batch_broadcast,
    drop_angle_broadcast,
]
