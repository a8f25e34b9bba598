"""Attention within sequences that lie end to end."""

from math import inf

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, I64, shape_of
from itc_mlir.lowering.linalg.bodies import Body, Tensor
from itc_mlir.lowering.linalg.builder import TensorBuilder, lowering
from itc_mlir.lowering.linalg.cache import attend_to_slots
from itc_mlir.lowering.scalar import Element, ScalarBuilder, checked_index


@lowering.register
def _packed_attention(
    op: itc.PackedAttentionOp,
    b: TensorBuilder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    ends: Tensor,
) -> Tensor:
    (count, _, bound, _), tokens = op.padded_scores, query.shape[2]

    def extent(body: Body) -> Element:
        """Each sequence's start, and then its length."""
        n, field = map(body.position, body.axes)
        neighbours = (body.extract(ends, [at]) for at in (body.maximum(n - 1, 0), n))
        return body.select(field < 1, *checked_sequence(body, op, n, *neighbours))

    def has_ended(body: Body) -> Element:
        return (body.read(ends, body.taps) <= body.position(body.axes[0])).to(I64)

    extents, sequences = b.map((count, 2), extent), b.reduce("sum", (tokens,), (count,), has_ended)

    def place(body: Body, axis: int) -> tuple[Element, Element, Element, Element]:
        """The token's sequence, that sequence's start and length, and the token's place in it."""
        n = body.minimum(body.read(sequences, [body.axes[axis]]), body.constant(count - 1, I64))
        start, length = (body.extract(extents, [n, body.as_index(field)]) for field in range(2))
        row = body.minimum(body.maximum(body.position(body.axes[axis]) - start, 0), length - 1)
        return n, start, length, row

    def slot(body: Body) -> Element:
        (_, start, length, row), column = place(body, 0), body.position(body.axes[1])
        return body.select(column < (length if op.causal is None else row + 1), start + column, -1)

    def masked(body: Body, score: Element) -> Element:
        n, _, _, row = place(body, 2)
        at = n, body.position(body.axes[1]), row, body.position(body.axes[3])
        pairs = zip(at, mask.shape, strict=True)
        term = body.extract(mask, [body.as_index(0) if size == 1 else x for x, size in pairs])
        return body.select(term, score, -inf) if mask.dtype == BOOL else score + term

    return attend_to_slots(op, b, query, key, value, b.map((tokens, bound), slot), masked)


def checked_sequence(
    b: ScalarBuilder, op: itc.PackedAttentionOp, n: Element, last_end: Element, end: Element
) -> tuple[Element, Element]:
    """Sequence `n`'s start and length. They are safe to use even if they fail the call."""
    (count, _, bound, _), tokens = op.padded_scores, shape_of(op.query)[2]
    first, last = (checked_index(b, op, x, tokens) for x in (b.select(n > 0, last_end, 0), end - 1))
    checked_index(b, op, b.select(n < count - 1, 0, b.constant(tokens, I64) - end), 1)
    return first, checked_index(b, op, last - first, bound) + 1
