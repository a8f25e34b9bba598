"""Stable sorting, in three ways.

Native code sorts long rows by radix, a byte at a time. Short rows and exported modules use a merge
sort in which every output element is found on its own, by a binary search: each pass is then one
parallel loop nest, which threads, vectors and other compilers all handle. Its number of passes
follows from the row's length, so where that varies, an export counts the keys below each one.
"""

from collections.abc import Sequence
from functools import partial
from math import prod

from xdsl.dialects import arith, math
from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, FLOATS, I32, I64, integer_range
from itc_mlir.lowering.linalg.bodies import Body, Code, Tensor
from itc_mlir.lowering.linalg.builder import TensorBuilder, lowering
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.sizes import is_fixed

_LONGEST_MERGED = 64
_DIGITS = 256


def sorted_order(b: TensorBuilder, keys: Tensor) -> Tensor:
    """The positions that put each row of signed integers in stable ascending order."""
    length = keys.shape[-1]
    if not b.portable and (not is_fixed(length) or length > _LONGEST_MERGED):
        rows = b.reshape(keys, (prod(keys.shape[:-1]), length))
        return b.reshape(_order_by_radix(b, rows), keys.shape)
    if not is_fixed(length):
        return _order_by_counting(b, keys)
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


def _order_by_radix(b: TensorBuilder, keys: Tensor) -> Tensor:
    order = b.map(keys.shape, lambda body: body.position(body.axes[-1]))
    for byte in range(keys.dtype.itemsize):

        def digit(body: Body, byte: int = byte, order: Tensor = order) -> Element:
            unsigned = _in_row(body, keys, body.read(order)) ^ integer_range(keys.dtype)[0]
            shifted = unsigned.apply(arith.ShRUIOp, body.constant(8 * byte, keys.dtype))
            return (shifted & _DIGITS - 1).to(I32)

        order = _distributed(b, order, b.map(keys.shape, digit))
    return order


def _distributed(b: TensorBuilder, order: Tensor, digits: Tensor) -> Tensor:
    """Each row of `order`, stably sorted by its digits."""
    rows, length = order.shape

    def sort_row(
        code: Code, row: SSAValue, result: SSAValue, counts: SSAValue
    ) -> Sequence[SSAValue]:
        def count(code: Code, at: list[SSAValue], counts: Tensor) -> Tensor:
            digit = code.extract(digits, [row, *at])
            return code.insert(code.extract(counts, [digit]) + 1, counts, [digit])

        def add_up(
            code: Code, digit: SSAValue, counts: SSAValue, total: SSAValue
        ) -> list[SSAValue]:
            held, start = Tensor(counts, I64), code.wrap(total, I64)
            end = start + code.extract(held, [digit])
            return [code.insert(start, held, [digit]).ssa, end.ssa]

        def place(code: Code, at: SSAValue, result: SSAValue, starts: SSAValue) -> list[SSAValue]:
            digit, held = code.extract(digits, [row, at]), Tensor(starts, I64)
            free = code.extract(held, [digit])
            written = code.insert(code.extract(order, [row, at]), Tensor(result, I64), [row, free])
            return [written.ssa, code.insert(free + 1, held, [digit]).ssa]

        zero = code.constant(0, I64)
        cleared = code.update(
            Tensor(counts, I64), (_DIGITS,), lambda c, at, x: c.insert(zero, x, at)
        )
        counted = code.update(cleared, (length,), count)
        starts, _ = code.loop(_DIGITS, [counted.ssa, zero.ssa], add_up)
        return code.loop(length, [result, starts], place)

    carried = [b.empty(order.shape, I64).ssa, b.empty((_DIGITS,), I64).ssa]
    return Tensor(b.code.loop(rows, carried, sort_row)[0], I64)


def _order_by_counting(b: TensorBuilder, keys: Tensor) -> Tensor:
    def precedes(body: Body) -> Element:
        own, other = body.read(keys), body.read(keys, [*body.axes[:-1], *body.taps])
        is_earlier = body.position(body.taps[0]) < body.position(body.axes[-1])
        return body.select(is_earlier, other <= own, other < own).to(I64)

    ranks = b.reduce("sum", keys.shape, keys.shape[-1:], precedes)

    def source(body: Body) -> Element:
        rank = body.read(ranks, [*body.axes[:-1], *body.taps])
        is_here = body.compare("eq", rank, body.position(body.axes[-1]))
        return body.select(is_here, body.position(body.taps[0]), 0)

    return b.reduce("sum", keys.shape, keys.shape[-1:], source)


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
