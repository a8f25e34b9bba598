"""A stable merge sort in which every output element is found on its own.

Each pass is then one parallel loop nest, which threads, vectors and other compilers all handle.
The price is a binary search per element and pass: `n * log(n)**2 / 2` steps in all.
"""

from functools import partial

from xdsl.dialects import math

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, FLOATS, I32, I64, integer_range
from itc_mlir.lowering.linalg.bodies import Body, Tensor
from itc_mlir.lowering.linalg.builder import TensorBuilder, lowering
from itc_mlir.lowering.scalar import Element


def sorted_order(b: TensorBuilder, keys: Tensor) -> Tensor:
    """The positions that put each row of signed integers in stable ascending order."""
    order = b.map(keys.shape, lambda body: body.position(body.axes[-1]))
    for level in range((keys.shape[-1] - 1).bit_length()):
        runs = permuted(b, keys, order) if level else keys
        order = permuted(b, order, b.map(keys.shape, partial(_merge, runs, 1 << level)))
    return order


def permuted(b: TensorBuilder, rows: Tensor, columns: Tensor) -> Tensor:
    return b.map(rows.shape, lambda body: _in_row(body, rows, body.read(columns)))


@lowering.register
def _sort(op: itc.SortOp, b: TensorBuilder, x: Tensor) -> tuple[Tensor, Tensor]:
    def key(body: Body) -> Element:
        ascending = _integer_key(body, body.read(x))
        return ascending if op.descending is None else ascending ^ -1

    order = sorted_order(b, b.map(x.shape, key))
    return permuted(b, x, order), order


def _integer_key(body: Body, x: Element) -> Element:
    """A signed integer that sorts as `x` must: the two zeros are equal, and NaN is the largest."""
    if x.dtype not in FLOATS:
        return x.to(I64 if x.dtype == I64 else I32)
    dtype = I32 if x.dtype == F32 else I64
    magnitude = x.apply(math.AbsFOp).read_as(dtype)
    key = body.select(x < 0, -magnitude, magnitude)
    return body.select(body.compare("ne", x, x), integer_range(dtype)[1], key)


def _merge(keys: Tensor, width: int, body: Body) -> Element:
    """Where one element comes from, when neighbouring sorted runs of `width` keys merge."""
    length, place = keys.shape[-1], body.position(body.axes[-1])
    start = place & -2 * width
    middle, end = (body.minimum(start + runs * width, length) for runs in (1, 2))
    # When a sequential merge writes `place`, its two cursors add up to this.
    both = middle + place

    def precedes(left: Element, right: Element) -> Element:
        safe = body.maximum(left, 0), body.minimum(right, length - 1)
        return _in_row(body, keys, safe[0]) <= _in_row(body, keys, safe[1])

    left, furthest = body.maximum(start, both - end), body.minimum(middle, place)
    for level in reversed(range(width.bit_length())):
        ahead = body.minimum(left + (1 << level), furthest)
        left = body.select(precedes(ahead - 1, both - ahead), ahead, left)
    right = both - left
    return body.select((left < middle) & ((right >= end) | precedes(left, right)), left, right)


def _in_row(body: Body, rows: Tensor, column: Element) -> Element:
    return body.extract(rows, [*map(body.index, body.axes[:-1]), column])
