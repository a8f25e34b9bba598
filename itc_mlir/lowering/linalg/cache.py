"""The key-value cache. Shapes are static at this stage, so the unfilled rows are masked."""

import math as constants
from collections.abc import Callable

from xdsl.dialects import math
from xdsl.ir import Operation
from xdsl.ir.affine import AffineExpr

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import shape_of
from itc_mlir.lowering.linalg.bodies import Body, Elements, Tensor
from itc_mlir.lowering.linalg.builder import TensorBuilder, lowering
from itc_mlir.lowering.linalg.contraction import multiply_heads
from itc_mlir.lowering.linalg.normalization import softmax
from itc_mlir.lowering.scalar import Element, ScalarBuilder, checked_index


def _offset(op: itc.UpdateCacheOp | itc.CachedAttentionOp, body: Body, position: Tensor) -> Element:
    """How far the loop over rows is past the position."""
    return body.position(body.axes[2]) - checked_index(body, op, body.read(position), op.positions)


@lowering.register
def _update_cache(
    op: itc.UpdateCacheOp, b: TensorBuilder, cache: Tensor, rows: Tensor, position: Tensor
) -> Elements:
    def written_here(body: Body) -> Element:
        place = checked_index(body, op, body.read(position, body.taps), op.positions)
        is_here = body.compare("eq", place, body.position(body.axes[0]))
        return body.select(is_here, body.position(body.taps[0]), -1)

    last = (
        b.reduce("max", cache.shape[2:3], position.shape, written_here) if position.shape else None
    )

    def element(body: Body) -> Element:
        row = body.read(last, body.axes[2:3]) if last else _offset(op, body, position)
        is_new = (row >= 0) & (row < rows.shape[2])
        batch, head, feature = (body.index(body.axes[axis]) for axis in (0, 1, 3))
        new = body.extract(rows, [batch, head, body.select(is_new, row, 0), feature])
        return body.select(is_new, new.to(cache.dtype), body.read(cache))

    return Elements(cache.shape, element)


@lowering.register
def _cached_attention(
    op: itc.CachedAttentionOp,
    b: TensorBuilder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    position: Tensor,
) -> Tensor:
    products = multiply_heads(b, query, key, transpose=True)

    def score(body: Body) -> Element:
        result = capped(op, body.read(products) * op.scale.value.data)
        row, column = map(body.position, body.axes[2:])
        age = body.read(position) + row - column
        return body.select((age >= 0) & (age < op.reach), result, -constants.inf)

    def filled(body: Body) -> Element:
        # An unfilled row may hold NaN, which a weight of zero would not hide.
        return body.select(_offset(op, body, position) < query.shape[2], body.read(value), 0)

    weights = b.store(softmax(b, b.map(products.shape, score), 3, zero_if_blind=False))
    return multiply_heads(b, weights, b.map(value.shape, filled), transpose=False)


@lowering.register
def _paged_attention(
    op: itc.PagedAttentionOp,
    b: TensorBuilder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    table: Tensor,
    spans: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    def slot(body: Body) -> Element:
        """The place in the cache of each key that a token sees, and -1 for the others."""
        token, column = map(body.position, body.axes)
        span = (body.extract(spans, [token, body.as_index(n)]) for n in range(3))
        sequence, first, stop = checked_span(body, op, *span)
        is_seen = (column >= first) & (column < stop)
        listed = body.select(is_seen, body.extract(table, [sequence, column]), 0)
        return body.select(is_seen, checked_index(body, op, listed, key.shape[2]), -1)

    def adjusted(body: Body, score: Element) -> Element:
        return capped(op, score) if bias is None else capped(op, score) + body.read(bias)

    slots = b.map((query.shape[2], table.shape[1]), slot)
    return attend_to_slots(op, b, query, key, value, slots, adjusted)


def attend_to_slots(
    op: itc.PagedAttentionOp | itc.PackedAttentionOp,
    b: TensorBuilder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    slots: Tensor,
    adjusted: Callable[[Body, Element], Element],
) -> Tensor:
    """Each token's row of `slots` lists its keys, among which -1 stands for none."""
    (_, heads, tokens, depth), length = query.shape, slots.shape[1]

    def cached(body: Body, cache: Tensor, column: AffineExpr, feature: AffineExpr) -> Element:
        place = body.read(slots, [body.axes[2], column])
        head = body.position(body.axes[1]) / (heads // cache.shape[1])
        at = [body.as_index(0), head, body.maximum(place, 0), body.index(feature)]
        return body.select(place >= 0, body.extract(cache, at).to(query.dtype), 0)

    def product(body: Body) -> Element:
        return body.read(query, [*body.axes[:3], *body.taps]) * cached(
            body, key, body.axes[3], body.taps[0]
        )

    products = b.reduce("sum", (1, heads, tokens, length), (depth,), product)

    def score(body: Body) -> Element:
        result = adjusted(body, body.read(products) * op.scale.value.data)
        return body.select(body.read(slots) >= 0, result, -constants.inf)

    zero_if_blind = getattr(op, "nan_if_blind", None) is None
    weights = b.store(softmax(b, b.map(products.shape, score), 3, zero_if_blind=zero_if_blind))

    def weighted(body: Body) -> Element:
        return body.read(weights, [*body.axes[:3], *body.taps]) * cached(
            body, value, body.taps[0], body.axes[3]
        )

    return b.reduce("sum", shape_of(op.result), (length,), weighted)


def checked_span(
    b: ScalarBuilder, op: itc.PagedAttentionOp, sequence: Element, first: Element, stop: Element
) -> tuple[Element, Element, Element]:
    """A row of `spans`. It fails the call if it leaves the table, and is safe to use even then."""
    sequences, length = shape_of(op.table)
    first, last = (checked_index(b, op, end, length) for end in (first, stop - 1))
    return (
        checked_index(b, op, sequence, sequences),
        first,
        first + checked_index(b, op, last - first, length) + 1,
    )


def capped(op: Operation, score: Element) -> Element:
    if (cap := getattr(op, "softcap", None)) is None:
        return score
    return (score / cap.value.data).apply(math.TanhOp) * cap.value.data
