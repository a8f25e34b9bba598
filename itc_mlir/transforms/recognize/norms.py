"""RMS norm and layer norm along the last axis."""

from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import shape_of
from itc_mlir.transforms.recognize.scaling import is_close, split_scale
from itc_mlir.transforms.values import either_order, made_by, uniform_value


def recognize_rms_norm(op: itc.MulOp | itc.DivOp) -> SSAValue | None:
    """`x * rsqrt(mean(x * x) + epsilon)`, or `x / sqrt(...)`."""
    if isinstance(op, itc.DivOp):
        candidates = [(op.lhs, _under_root(op.rhs))]
    else:
        candidates = [(x, _under_inverse_root(factor)) for x, factor in either_order(op)]
    for x, radicand in candidates:
        total = made_by(radicand, itc.AddOp)
        for mean, constant in either_order(total) if total else []:
            square, epsilon = made_by(averaged(mean), itc.MulOp), uniform_value(constant)
            is_square = square is not None and square.lhs is square.rhs is x
            if is_square and epsilon is not None and x.type == op.result.type:
                return itc.RmsNormOp(x, epsilon).result
    return None


def recognize_layer_norm(op: itc.RmsNormOp) -> SSAValue | None:
    """`rms_norm(x - mean(x))`."""
    centred = made_by(op.input, itc.SubOp)
    if centred is None or averaged(centred.rhs) is not centred.lhs:
        return None
    return itc.LayerNormOp(centred.lhs, op.epsilon.value.data).result


def _under_root(value: SSAValue) -> SSAValue | None:
    return root.input if (root := made_by(value, itc.SqrtOp)) else None


def _under_inverse_root(value: SSAValue) -> SSAValue | None:
    match op := value.owner:
        case itc.RsqrtOp():
            return op.input
        case itc.DivOp() if uniform_value(op.lhs) == 1:
            return _under_root(op.rhs)
        case itc.PowOp() if uniform_value(op.rhs) == -0.5:
            return op.lhs
    return None


def averaged(value: SSAValue) -> SSAValue | None:
    """What `value` is the mean of along the last axis."""
    reduced, scale = split_scale(value) or (value, 1.0)
    op = made_by(reduced, itc.ReduceOp)
    if op is None or op.axes.get_values() != (len(shape_of(op.input)) - 1,):
        return None
    weight_of_sum = {"mean": scale, "sum": scale * shape_of(op.input)[-1]}.get(op.kind.data, 0)
    return op.input if is_close(weight_of_sum, 1) else None
