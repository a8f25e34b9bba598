"""Rules that undo the ways in which lowering to linalg spells an op out."""

import math
from dataclasses import replace

import numpy as np
from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, F64, FLOATS, dtype_of, shape_of
from itc_mlir.lowering.linalg.builder import MOST_SINGLE_PRECISION_TERMS
from itc_mlir.support.sizes import highest
from itc_mlir.transforms.driver import Rule
from itc_mlir.transforms.recognize.norms import averaged
from itc_mlir.transforms.recognize.scaling import split_scale
from itc_mlir.transforms.values import (
    either_order,
    made_by,
    readers,
    reshaped,
    size_of,
    uniform_value,
    with_operands,
    with_rank,
)

_DEEPEST_EPILOGUE = 8


def drop_negated_condition(op: itc.WhereOp) -> SSAValue | None:
    negation = made_by(op.condition, itc.XorOp)
    if negation is None or uniform_value(negation.rhs) != 1 or size_of(negation.rhs) != 1:
        return None
    condition = reshaped(negation.lhs, shape_of(op.condition))
    return itc.WhereOp(condition, op.if_false, op.if_true).result


def select_to_bound(op: itc.WhereOp) -> SSAValue | None:
    """`bound if x < bound else x`, which keeps NaN as a maximum does."""
    test, bound = made_by(op.condition, itc.CompareOp), uniform_value(op.if_true)
    if test is None or test.lhs is not op.if_false or test.lhs.type != op.result.type:
        return None
    kind = {"l": itc.MaximumOp, "g": itc.MinimumOp}.get(test.predicate.data[0])
    is_bound = bound is not None and uniform_value(test.rhs) == bound
    return kind(test.lhs, op.if_true).result if kind and is_bound else None


def bound_to_clamp(op: itc.MaximumOp | itc.MinimumOp) -> SSAValue | None:
    for x, other in either_order(op):
        bound = uniform_value(other)
        if bound is None or x.type != op.result.type or dtype_of(x) not in FLOATS:
            continue
        if isinstance(op, itc.MaximumOp):
            return itc.ClampOp(x, bound, None).result
        if relu := made_by(x, itc.ReluOp):
            return itc.ClampOp(relu.input, 0, bound).result
        return itc.ClampOp(x, None, bound).result
    return None


def quotient_to_sigmoid(op: itc.DivOp) -> SSAValue | None:
    """`1 / (1 + exp(-x))`, and `x / (1 + exp(-x))`."""
    total = made_by(op.rhs, itc.AddOp)
    for term, one in either_order(total) if total else []:
        power = made_by(term, itc.ExpOp)
        negated = power and made_by(power.input, itc.NegOp)
        if negated and uniform_value(one) == 1 and negated.input.type == op.result.type:
            if op.lhs is negated.input:
                return itc.SiluOp(op.lhs).result
            if uniform_value(op.lhs) == 1:
                return itc.SigmoidOp(negated.input).result
    return None


def quotient_to_mean(op: itc.DivOp) -> SSAValue | None:
    view = made_by(op.lhs, itc.ReshapeOp)
    total = made_by(view.input if view else op.lhs, itc.ReduceOp)
    if total is None or total.kind.data != "sum" or dtype_of(op.result) not in FLOATS:
        return None
    axes = total.axes.get_values()
    count = math.prod(shape_of(total.input)[axis] for axis in axes)
    cast = made_by(op.rhs, itc.CastOp)
    size = made_by(cast.input, itc.ArangeOp) if cast and not shape_of(op.rhs) else None
    if (size.first if size else uniform_value(op.rhs)) != count or op.lhs.type != op.result.type:
        return None
    return reshaped(itc.ReduceOp("mean", total.input, axes).result, shape_of(op.result))


def narrow_long_sum(op: itc.CastOp) -> SSAValue | None:
    """`itc.reduce` itself adds in `f64` where there may be this many terms."""
    view = made_by(op.input, itc.ReshapeOp)
    total = made_by(view.input if view else op.input, itc.ReduceOp)
    wide = total and made_by(total.input, itc.CastOp)
    if not total or not wide or total.kind.data not in ("sum", "mean"):
        return None
    if (dtype_of(wide.input), dtype_of(wide.result), dtype_of(op.result)) != (F32, F64, F32):
        return None
    count = math.prod(shape_of(wide.input)[axis] for axis in total.axes.get_values())
    if highest(count) <= MOST_SINGLE_PRECISION_TERMS:
        return None
    return reshaped(with_operands(total, [wide.input]), shape_of(op.result))


def narrow_variance(op: itc.CastOp) -> SSAValue | None:
    """torch-mlir takes the variance of `f32` rows in `f64`, which would hide its layer norms."""
    square = made_by(averaged(op.input), itc.MulOp)
    centred = made_by(square.lhs, itc.SubOp) if square and square.lhs is square.rhs else None
    wide = centred and made_by(centred.lhs, itc.CastOp)
    if not centred or not wide or averaged(centred.rhs) is not wide.result:
        return None
    if (dtype_of(wide.input), dtype_of(wide.result), dtype_of(op.result)) != (F32, F64, F32):
        return None
    last = [len(shape_of(wide.input)) - 1]
    distance = itc.SubOp(wide.input, itc.ReduceOp("mean", wide.input, last).result).result
    return itc.ReduceOp("mean", itc.MulOp(distance, distance).result, last).result


def restore_batch_axes(op: itc.ReshapeOp) -> SSAValue | None:
    """`linalg.batch_matmul` has a single batch axis, so attention arrives between reshapes."""
    product, shape = made_by(op.input, itc.MatmulOp), shape_of(op.result)
    if product is None or not op.input.has_one_use() or len(shape) <= len(shape_of(op.input)):
        return None
    batches = {shape_of(value)[:-2] for value in (*product.operands, op.input)}
    if shape[-2:] != shape_of(op.input)[-2:] or len(batches) > 1 or batches == {()}:
        return None
    operands = [reshaped(x, shape[:-2] + shape_of(x)[-2:]) for x in product.operands]
    return with_operands(product, operands)


def absorb_attention_scales(op: itc.AttentionOp) -> SSAValue | None:
    operands, scale = [*op.operands], op.scale.value.data
    turned = made_by(op.key, itc.TransposeOp)
    if scaled := split_scale(op.query):
        operands[0], scale = scaled[0], scale * scaled[1]
    elif turned and (scaled := split_scale(turned.input)):
        operands[1], scale = with_operands(turned, [scaled[0]]), scale * scaled[1]
    else:
        return None
    flags = {"causal": op.causal is not None, "nan_if_blind": op.nan_if_blind is not None}
    return itc.AttentionOp(*operands, scale=scale, **flags).result


def absorb_pool_padding(op: itc.PoolOp) -> SSAValue | None:
    pad, is_max = made_by(op.input, itc.PadOp), isinstance(op, itc.MaxPoolOp)
    if pad is None or op.padding or op.ceil_mode or any(pad.before[:2] + pad.after[:2]):
        return None
    window = replace(op.window, pad_before=pad.before[2:], pad_after=pad.after[2:])
    widths = zip(window.pad_before + window.pad_after, window.size * 2, strict=True)
    if not size_of(pad.input) or any(width >= size for width, size in widths):
        return None
    if uniform_value(pad.fill) != (-math.inf if is_max else 0):
        return None
    if not isinstance(op, itc.AvgPoolOp):
        return itc.MaxPoolOp(pad.input, window).result
    divisor = None if op.divisor is None else op.divisor.value.data
    return itc.AvgPoolOp(pad.input, window, True, divisor).result


def whole_window_to_sum(op: itc.AvgPoolOp) -> SSAValue | None:
    shape = shape_of(op.input)
    if op.padding or op.window.size != shape[2:] or not op.divisor or op.divisor.value.data != 1:
        return None
    return itc.ReduceOp("sum", op.input, range(2, len(shape))).result


def pad_after_transpose(op: itc.TransposeOp) -> SSAValue | None:
    """So that the convolution or pool after it can absorb the padding."""
    pad, order = made_by(op.input, itc.PadOp), op.permutation.get_values()
    if not pad or not all(isinstance(x, itc.ConvOp | itc.PoolOp) for x in readers(op.result)):
        return None
    widths = (tuple(row[axis] for axis in order) for row in (pad.before, pad.after))
    return itc.PadOp(with_operands(op, [pad.input]), pad.fill, *widths).result


def sink_image_transpose(op: itc.ElementwiseOp) -> SSAValue | None:
    """Channels-last ops arrive between transposes, which cancel once they meet."""
    turns = [x.owner for x in op.operands if isinstance(x.owner, itc.TransposeOp)]
    turn = next((x for x in turns if _is_image(x.input, _DEEPEST_EPILOGUE)), None)
    if turn is None or isinstance(op, itc.ScaledOp):
        return None
    order = turn.permutation.get_values()
    back = np.argsort(order).tolist()
    if len(shape_of(op.results[0])) != len(order):
        return None
    operands = [
        itc.TransposeOp(reshaped(x, with_rank(shape_of(x), len(order))), back).result
        if shape_of(x)
        else x
        for x in op.operands
    ]
    return itc.TransposeOp(with_operands(op, operands), order).result


def _is_image(value: SSAValue, depth: int) -> bool:
    op = value.owner
    if depth and isinstance(op, itc.ElementwiseOp):
        return any(_is_image(x, depth - 1) for x in op.operands if x.type == value.type)
    return isinstance(op, itc.ConvOp | itc.PoolOp) and len(shape_of(value)) > 3


RULES: list[Rule] = [
    drop_negated_condition,
    select_to_bound,
    bound_to_clamp,
    quotient_to_sigmoid,
    quotient_to_mean,
    narrow_variance,
    narrow_long_sum,
    restore_batch_axes,
    absorb_attention_scales,
    absorb_pool_padding,
    whole_window_to_sum,
    pad_after_transpose,
    sink_image_transpose,
]
