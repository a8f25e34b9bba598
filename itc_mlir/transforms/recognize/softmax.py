"""`exp(x - max(x)) / sum(exp(x - max(x)))`, and the test for a row that is all `-inf`."""

import math

from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F64, Shape, dtype_of
from itc_mlir.transforms.driver import Declined
from itc_mlir.transforms.values import made_by, uniform_value


def recognize_softmax(op: itc.DivOp) -> SSAValue | None:
    power, total = made_by(op.lhs, itc.ExpOp), made_by(op.rhs, itc.ReduceOp)
    if power is None or total is None or (total.kind.data, total.input) != ("sum", op.lhs):
        return None
    shifted, axes = made_by(power.input, itc.SubOp), total.axes.get_values()
    if shifted is None or shifted.lhs.type != op.result.type or not _is_peak(shifted, axes):
        raise Declined("is not a softmax: the maximum is not subtracted first")
    if len(axes) != 1:
        raise Declined("is not a softmax: it sums over several axes")
    return itc.SoftmaxOp(shifted.lhs, axes[0]).result


def is_blind_row(condition: SSAValue, softmax: itc.SoftmaxOp) -> bool:
    """Whether it holds just where a row of the softmax's input is all `-inf`."""
    axes = (softmax.axis.value.data,)
    everywhere = _reduced(condition, "min", axes)
    test = made_by(everywhere or condition, itc.CompareOp)
    if test is None or test.predicate.data != "eq" or uniform_value(test.rhs) != -math.inf:
        return False
    tested = test.lhs if everywhere else _reduced(test.lhs, "max", axes)
    widened = made_by(tested, itc.CastOp)
    return softmax.input in (tested, widened and dtype_of(widened.result) == F64 and widened.input)


def _is_peak(shifted: itc.SubOp, axes: Shape) -> bool:
    """A row with a NaN gives NaN whatever is subtracted, so the maximum may also skip NaN."""
    x, peak = shifted.operands

    def is_number(condition: SSAValue | None) -> bool:
        test = made_by(condition, itc.CompareOp)
        return test is not None and test.predicate.data == "eq" and test.lhs is test.rhs is x

    guard = made_by(peak, itc.WhereOp)
    if guard and is_number(_reduced(guard.condition, "max", axes)):
        peak = guard.if_true
    source = _reduced(peak, "max", axes)
    if (numbers := made_by(source, itc.WhereOp)) and is_number(numbers.condition):
        return source is x or numbers.if_true is x
    return source is x


def _reduced(value: SSAValue, kind: str, axes: Shape) -> SSAValue | None:
    op = made_by(value, itc.ReduceOp)
    return op.input if op and (op.kind.data, op.axes.get_values()) == (kind, axes) else None
