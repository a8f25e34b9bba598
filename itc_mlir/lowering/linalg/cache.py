"""The key-value cache. Shapes are static at this stage, so the unfilled rows are masked."""

import math as constants

from xdsl.dialects import math

from itc_mlir.dialects import itc
from itc_mlir.lowering.linalg.bodies import Body, Elements, Tensor
from itc_mlir.lowering.linalg.builder import TensorBuilder, lowering
from itc_mlir.lowering.linalg.contraction import multiply_heads
from itc_mlir.lowering.linalg.normalization import softmax
from itc_mlir.lowering.scalar import Element, checked_index


def _offset(op: itc.UpdateCacheOp | itc.CachedAttentionOp, body: Body, position: Tensor) -> Element:
    """How far the loop over rows is past the position."""
    return body.position(body.axes[2]) - checked_index(body, op, body.read(position), op.positions)


@lowering.register
def _update_cache(
    op: itc.UpdateCacheOp, b: TensorBuilder, cache: Tensor, rows: Tensor, position: Tensor
) -> Elements:
    def element(body: Body) -> Element:
        row = _offset(op, body, position)
        is_new = (row >= 0) & (row < rows.shape[2])
        batch, head, feature = (body.index(body.axes[axis]) for axis in (0, 1, 3))
        new = body.extract(rows, [batch, head, body.select(is_new, row, 0), feature])
        return body.select(is_new, new, body.read(cache))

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
        result = body.read(products) * op.scale.value.data
        if op.softcap is not None:
            result = (result / op.softcap.value.data).apply(math.TanhOp) * op.softcap.value.data
        row, column = map(body.position, body.axes[2:])
        age = body.read(position) + row - column
        return body.select((age >= 0) & (age < op.reach), result, -constants.inf)

    def filled(body: Body) -> Element:
        # An unfilled row may hold NaN, which a weight of zero would not hide.
        return body.select(_offset(op, body, position) < query.shape[2], body.read(value), 0)

    weights = b.store(softmax(b, b.map(products.shape, score), 3, zero_if_blind=False))
    return multiply_heads(b, weights, b.map(value.shape, filled), transpose=False)
