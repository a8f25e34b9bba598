"""Paged attention for each token by itself, as in decoding, which reads its keys once.

It is vectorized over features, and query heads that share a key head share each load. The keys are
split among tasks, since there may be fewer key heads than threads. A second kernel combines the
partial results.
"""

from dataclasses import dataclass
from itertools import product
from math import gcd, inf

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I32, I64, shape_of
from itc_mlir.lowering.kernels.attention.paged import Pages
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.approximations import exp_of_nonpositive
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.expression import Expression, allocate_output, members_of
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.tiles import (
    Accumulators,
    best_tile,
    most_rows,
    vector_widths,
)
from itc_mlir.lowering.linalg.cache import capped
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.targets import CACHE_LINE

_KEYS_AHEAD = 32


@dataclass(frozen=True)
class _Parts:
    """Softmax over a share of the keys, not yet normalized. Each is `[part, token, head, ...]`."""

    weighted: View
    peaks: View
    sums: View


def lower_token_attention(planner: KernelPlanner, op: Operation) -> None:
    pages, shape = Pages.of(planner, members_of(op)[0]), shape_of(op.results[0])
    (_, heads, tokens, width), key_heads = shape, pages.key.shape[0]
    count = planner.threads // gcd(planner.threads, key_heads) if tokens == 1 else 1
    # A head's peak and sum follow its vectors, so that they cross between cores together.
    memory = View.allocate((count, tokens, heads, round_up(width + 2, planner.target.lanes)), F32)
    parts = _Parts(
        *(memory.narrowed(3, *span) for span in ((0, width), (width, 1), (width + 1, 1)))
    )
    planner.launch("token_attention", (count, tokens, key_heads), _attend, pages, parts)
    epilogue = Expression.epilogue(planner, op)
    output = allocate_output(planner, op, (0, 1, 2, 3), shape)
    planner.launch("join_attention", (tokens,), _join, parts, epilogue, output)


@dataclass(frozen=True)
class _Rows:
    """A task's keys or values, in the order of its sequence."""

    cache: View
    slots: View

    def at(self, k: KernelBuilder, number: Position) -> View:
        return self.cache[k.position(k.load(self.slots, number))]


def _attend(k: KernelBuilder, pages: Pages, parts: _Parts) -> None:
    k.contract = True
    (part, token, key_head), shares = k.task, parts.weighted.shape[0]
    group, most = pages.query.shape[0] // pages.key.shape[0], ceil_div(pages.table.shape[1], shares)
    sequence, first, stop = map(k.position, pages.span(k, token))
    share = (stop - first + shares - 1) // shares
    first = k.least(first + k.position(k.number(share) * k.number(part)), stop)
    count = k.settled(k.least(share, stop - first))
    slots = k.scratch([most], I64)
    for key in k.loop(count):
        k.store(pages.slot(k, sequence, first + key), slots, key)
    keys, values = (_Rows(cache[key_head], slots) for cache in (pages.key, pages.value))
    weighted, peaks, sums = (
        view[part, token].narrowed(0, key_head * group, group)
        for view in (parts.weighted, parts.peaks, parts.sums)
    )
    scores = k.scratch([group, round_up(most, k.target.lanes)], F32)
    queries = pages.query.permuted((1, 0, 2))[token].narrowed(0, key_head * group, group)
    # The loops below prefetch only from `_KEYS_AHEAD` on, which a short sequence never reaches.
    for rows in keys, values:
        for key in k.loop(k.least(_KEYS_AHEAD, count)):
            _prefetch_row(k, rows.at(k, key))
    _score(k, pages.op, queries, keys, count, scores)
    for head in k.loop(group):
        for key in k.loop(count) if pages.bias else ():
            assert pages.bias
            bias = k.load(pages.bias, key_head * group + head, token, first + key)
            k.store(k.load(scores, head, key) + bias, scores, head, key)
        peak, total = _exponentiate(k, scores[head], count)
        k.store(peak, peaks, head, 0)
        k.store(total, sums, head, 0)
    _weigh(k, scores, values, count, weighted)


def _score(
    k: KernelBuilder,
    op: itc.PagedAttentionOp,
    queries: View,
    keys: _Rows,
    count: Position,
    scores: View,
) -> None:
    """Take as many keys at a time as there are lanes, so that one tree adds up all their lanes."""
    lanes, (group, depth) = k.target.lanes, queries.shape
    products = k.scratch([group, lanes, lanes], F32)
    together = 2 if group <= most_rows(k.target, 2) else 1
    for block in k.loop(0, count, lanes):
        for first in k.loop(0, k.least(lanes, count - block), together):
            numbers = [k.least(block + first + key, count - 1) for key in range(together)]
            for number in numbers:
                _prefetch_row(k, keys.at(k, k.least(number + _KEYS_AHEAD, count - 1)))
            rows = [keys.at(k, number) for number in numbers]
            totals = Accumulators(k, [[k.splat(0, F32, lanes)] * together] * group)
            for at, width in vector_widths(depth, lanes):
                loaded = [k.padded(k.load(row, at, lanes=width).to(F32), lanes) for row in rows]
                for head in range(group):
                    query = k.padded(k.load(queries, head, at, lanes=width), lanes)
                    totals.multiply_add(head, query, loaded)
            for head, key in product(range(group), range(together)):
                k.store(totals[head][key], products, head, first + key, 0)
        is_key = k.lane_numbers(lanes).to(I32) < k.number(count - block).to(I32)
        for head in k.loop(group):
            rows = [k.load(products, head, key, 0, lanes=lanes) for key in range(lanes)]
            score = capped(op, _row_sums(k, rows) * op.scale.value.data)
            k.store(k.select(is_key, score, -inf), scores, head, block)


def _prefetch_row(k: KernelBuilder, row: View) -> None:
    for at in range(0, row.shape[0], CACHE_LINE // row.dtype.itemsize):
        k.prefetch(row, at)


def _row_sums(k: KernelBuilder, rows: list[Element]) -> Element:
    """A vector whose lane `i` is the sum of the lanes of `rows[i]`."""
    lanes = len(rows)
    while len(rows) > 1:
        # Shuffles within each four lanes are cheaper, so they do the levels with the most rows.
        span, unit = (4, 1) if 4 * len(rows) > lanes else (lanes, 4)
        evens = [
            side + start + at + lane
            for start in range(0, lanes, span)
            for side in (0, lanes)
            for at in range(0, span, 2 * unit)
            for lane in range(unit)
        ]
        odds = [pick + unit for pick in evens]
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [k.shuffle(a, b, evens) + k.shuffle(a, b, odds) for a, b in pairs]
    return rows[0]


def _exponentiate(k: KernelBuilder, scores: View, count: Position) -> tuple[Element, Element]:
    lanes = k.target.lanes
    peaks, sums = (k.variable(k.splat(start, F32, lanes)) for start in (-inf, 0))
    for at in k.loop(0, count, lanes):
        peaks.value = k.larger(k.load(scores, at, lanes=lanes), peaks.value)
    peak = k.across_lanes(peaks.value, k.larger)
    for at in k.loop(0, count, lanes):
        weights = exp_of_nonpositive(k.load(scores, at, lanes=lanes) - peak)
        k.store(weights, scores, at)
        sums.value += weights
    return peak, k.across_lanes(sums.value, Element.__add__)


def _weigh(k: KernelBuilder, weights: View, values: _Rows, count: Position, weighted: View) -> None:
    lanes, (group, features) = k.target.lanes, weighted.shape
    height, width = best_tile(k.target, group, ceil_div(features, lanes))
    for feature, size in k.tiles(features, width * lanes):
        vectors = vector_widths(size, lanes)
        for top, rows in k.tiles(group, height):
            totals = Accumulators(k, [[k.splat(0, F32, n) for _, n in vectors]] * rows)
            for key in k.loop(count):
                _prefetch_row(
                    k,
                    values.at(k, k.least(key + _KEYS_AHEAD, count - 1)).narrowed(0, feature, size),
                )
                value = values.at(k, key)
                loaded = [k.load(value, feature + at, lanes=n).to(F32) for at, n in vectors]
                for row in range(rows):
                    totals.multiply_add(row, k.load(weights, top + row, key), loaded)
            totals.store(weighted.sliced((top, feature), (rows, size)))


def _join(k: KernelBuilder, parts: _Parts, epilogue: Expression, output: View) -> None:
    k.contract = True
    (count, _, heads, width), (n,) = parts.weighted.shape, k.task
    vectors = vector_widths(width, k.target.lanes)
    for head in k.loop(heads):
        peak, total = (k.variable(k.constant(start, F32)) for start in (-inf, 0))
        for part in k.loop(count):
            peak.value = k.larger(k.load(parts.peaks, part, n, head, 0), peak.value)
        weighted = Accumulators(k, [[k.splat(0, F32, lanes) for _, lanes in vectors]])
        for part in k.loop(count):
            factor = exp_of_nonpositive(k.load(parts.peaks, part, n, head, 0) - peak.value)
            total.value += factor * k.load(parts.sums, part, n, head, 0)
            own = [k.load(parts.weighted, part, n, head, at, lanes=size) for at, size in vectors]
            weighted.multiply_add(0, factor, own)
        results = [vector * (1 / total.value) for vector in weighted[0]]
        epilogue.finish(k, results, (0, head, n, 0), output[0, head, n])
