"""Rules that keep a widened half-precision weight from being folded into an `f32` one."""

from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, HALVES, dtype_of, shape_of
from itc_mlir.transforms.driver import Rule
from itc_mlir.transforms.values import made_by, with_operands


def _narrow(value: SSAValue) -> SSAValue | None:
    """The half-precision weight, or part of one, that `value` is widened from."""
    cast = made_by(value, itc.CastOp)
    if cast is None or dtype_of(cast.input) not in HALVES or dtype_of(value) != F32:
        return None
    source = cast.input
    while isinstance(source.owner, itc.ReshapeOp | itc.TransposeOp | itc.SliceOp):
        source = source.owner.input
    return None if itc.constant_value(source) is None else cast.input


def widen_later(
    op: itc.ReshapeOp | itc.TransposeOp | itc.SliceOp | itc.GatherOp,
) -> SSAValue | None:
    weight = _narrow(op.input)
    return weight and itc.CastOp(with_operands(op, [weight, *op.operands[1:]]), F32).result


def widen_in_the_kernel(op: itc.LinearOp | itc.MatmulOp) -> SSAValue | None:
    weight = _narrow(op.operands[1])
    if weight is None or len(shape_of(weight)) != 2 or shape_of(op.operands[0])[-1] % 2:
        return None
    if isinstance(op, itc.MatmulOp):
        return itc.LinearOp(op.lhs, itc.TransposeOp(weight, (1, 0)).result).result
    return with_operands(op, [op.input, weight, *op.operands[2:]])


RULES: list[Rule] = [widen_later, widen_in_the_kernel]
