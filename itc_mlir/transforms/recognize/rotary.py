"""`x * cos + concat(-second_half, first_half) * sin`."""

from xdsl.ir import SSAValue

from itc_mlir.dialects.itc import AddOp, ConcatOp, MulOp, NegOp, RotaryOp, SliceOp
from itc_mlir.dialects.itc.elementwise import REALS
from itc_mlir.dialects.types import Shape, dtype_of, shape_of
from itc_mlir.transforms.values import either_order, made_by


def recognize_rotary(op: AddOp) -> SSAValue | None:
    for first, second in either_order(op):
        straight, turned = made_by(first, MulOp), made_by(second, MulOp)
        if straight is None or turned is None or dtype_of(op.result) not in REALS:
            continue
        for x, cos in either_order(straight):
            for rotated, sin in either_order(turned):
                if x.type == op.result.type and _is_rotation(rotated, x):
                    return RotaryOp(x, cos, sin).result
    return None


def _is_rotation(value: SSAValue, x: SSAValue) -> bool:
    joined, shape = made_by(value, ConcatOp), shape_of(x)
    if joined is None or len(joined.inputs) != 2 or value.type != x.type:
        return False
    negated, half = made_by(joined.inputs[0], NegOp), (*shape[:-1], shape[-1] // 2)
    if negated is None or any(shape_of(part) != half for part in joined.inputs):
        return False
    source, start, steps = _as_slice(x)
    middle = (*start[:-1], start[-1] + half[-1] * steps[-1])
    halves = _as_slice(joined.inputs[1]), _as_slice(negated.input)
    return halves == ((source, start, steps), (source, middle, steps))


def _as_slice(value: SSAValue) -> tuple[SSAValue, Shape, Shape]:
    """Where `x` is itself a slice, its halves have become slices of the same source."""
    if op := made_by(value, SliceOp):
        return op.input, op.start.get_values(), op.steps
    rank = len(shape_of(value))
    return value, (0,) * rank, (1,) * rank
