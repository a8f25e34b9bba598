"""`softmax(query @ key^T * scale + mask) @ value`, and key heads repeated for the query heads."""

import math
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import shape_of
from itc_mlir.transforms.canonicalize.broadcasts import essential_shape
from itc_mlir.transforms.driver import Declined
from itc_mlir.transforms.recognize.scaling import split_scale
from itc_mlir.transforms.recognize.softmax import is_blind_row
from itc_mlir.transforms.values import (
    broadcast,
    either_order,
    made_by,
    readers,
    reshaped,
    uniform_value,
    with_operands,
    with_rank,
)

_MOST_ADDED_MASKS = 3


@dataclass
class _Scores:
    """How the input of a softmax was computed."""

    product: itc.MatmulOp
    scale: float = 1.0
    added: list[SSAValue] = field(default_factory=list)
    selector: itc.WhereOp | None = None
    """Puts `-inf` in the place of the hidden scores."""


def recognize_attention(op: itc.MatmulOp) -> SSAValue | None:
    weights, shape = op.lhs, shape_of(op.lhs)
    guard = made_by(weights, itc.WhereOp)
    softmax = made_by(guard.if_false if guard else weights, itc.SoftmaxOp)
    if softmax is None:
        return None
    if guard and not (uniform_value(guard.if_true) == 0 and is_blind_row(guard.condition, softmax)):
        raise Declined("is not fused into attention: a select follows the softmax")
    if not weights.has_one_use() or not softmax.result.has_one_use():
        raise Declined("is not fused into attention: the softmax has a second reader")
    if softmax.axis.value.data != len(shape) - 1:
        raise Declined("is not fused into attention: the softmax is not along the last axis")
    if len(shape) > 4 or shape_of(op.result)[:-1] != shape[:-1] or 0 in shape:
        raise Declined("is not fused into attention: its batch axes are too many, or broadcast")
    scores = _selected_scores(softmax.input) or _added_scores(softmax.input, _MOST_ADDED_MASKS)
    if scores is None or shape_of(scores.product.result) != shape:
        raise Declined(
            "is not fused into attention: the scores are not a scaled and masked product "
            "that only the softmax reads"
        )
    batch = with_rank(shape, 4)[:2]
    query, columns, value = (
        broadcast(part, (*batch, *shape_of(part)[-2:]))
        for part in (*scores.product.operands, op.rhs)
    )
    key = itc.TransposeOp(columns, (0, 1, 3, 2)).result
    attention = itc.AttentionOp(
        query, key, value, _mask(scores), scale=scores.scale, nan_if_blind=guard is None
    )
    return reshaped(attention.result, shape_of(op.result))


def _has_one_reader(value: SSAValue) -> bool:
    """The test for a blind row does not count, since it goes away with the softmax."""
    tests = itc.ReduceOp | itc.CompareOp | itc.CastOp
    return sum(not isinstance(reader, tests) for reader in readers(value)) == 1


def _selected_scores(value: SSAValue) -> _Scores | None:
    """A finite fill, such as `-1e9`, is no mask: a row that it fills attends to every key."""
    selector = made_by(value, itc.WhereOp)
    if selector is None or not _has_one_reader(value):
        return None
    for kept, fill in (
        (selector.if_true, selector.if_false),
        (selector.if_false, selector.if_true),
    ):
        if uniform_value(fill) == -math.inf and (scores := _scaled_scores(kept)):
            scores.selector = selector
            return scores
    return None


def _added_scores(value: SSAValue, depth: int) -> _Scores | None:
    total = made_by(value, itc.AddOp)
    if total is None or not depth or not _has_one_reader(value):
        return _scaled_scores(value)
    for rest, mask in either_order(total):
        if scores := _added_scores(rest, depth - 1):
            scores.added.append(mask)
            return scores
    return None


def _scaled_scores(value: SSAValue) -> _Scores | None:
    scale = 1.0
    while _has_one_reader(value) and (scaled := split_scale(value)):
        value, scale = scaled[0], scale * scaled[1]
    product = made_by(value, itc.MatmulOp)
    return _Scores(product, scale) if product and _has_one_reader(value) else None


def _mask(scores: _Scores) -> SSAValue | None:
    if (selector := scores.selector) is None:
        total = None
        for mask in scores.added:
            total = mask if total is None else itc.AddOp(total, mask).result
        return total
    if uniform_value(selector.if_false) == -math.inf:
        return selector.condition
    return itc.XorOp(selector.condition, itc.ConstantOp(True).result).result


def share_repeated_heads(op: itc.AttentionOp) -> SSAValue | None:
    """Attention reads grouped key and value heads as they are, so they need no copies."""
    key, value = _repeated_heads(op.key), _repeated_heads(op.value)
    if key is None or value is None or key[1] != value[1]:
        return None
    distinct = [
        reshaped(source, (shape[0], heads, *shape[2:]))
        for (source, heads), shape in ((key, shape_of(op.key)), (value, shape_of(op.value)))
    ]
    return with_operands(op, [op.query, *distinct, *op.operands[3:]])


def _repeated_heads(value: SSAValue) -> tuple[SSAValue, int] | None:
    """The value that has each head of `value` once, and its number of heads."""
    batch, heads, *rows = shape_of(value)
    merged = made_by(value, itc.ReshapeOp)
    if (repeat := made_by(merged.input if merged else value, itc.BroadcastOp)) is None:
        return None
    if merged is None:
        is_one_head = heads > 1 and essential_shape(value) == (batch, 1, *rows)
        return (repeat.input, 1) if is_one_head else None
    shape = shape_of(repeat.result)
    if len(shape) != 5 or not 0 < shape[1] < heads or shape[1] * shape[2] != heads:
        return None
    is_grouped = essential_shape(repeat.result) == (batch, shape[1], 1, *rows)
    is_grouped &= shape == (batch, *shape[1:3], *rows)
    return (repeat.input, shape[1]) if is_grouped else None
