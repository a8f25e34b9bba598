"""Attention for a single new token, which reads the filled part of the KV cache once.

It is vectorized over features, and query heads that share a key head share each load. The keys are
split among tasks, since there may be fewer key heads than threads. A second kernel combines the
partial results.
"""

from dataclasses import dataclass
from math import gcd, inf

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I32, dtype_of, shape_of
from itc_mlir.lowering.kernels.attention.blocks import capped
from itc_mlir.lowering.kernels.attention.cache import checked_position
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.approximations import exp_of_nonpositive
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.expression import Expression, allocate_output, members_of
from itc_mlir.lowering.kernels.general.copies import with_dense_rows
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.tiles import Accumulators, best_tile, vector_widths
from itc_mlir.lowering.scalar import Element
from itc_mlir.targets import CACHE_LINE

_KEYS_AHEAD = 16


@dataclass(frozen=True)
class _Parts:
    """Softmax over a share of the keys, not yet normalized. Each is `[part, batch, head, ...]`."""

    weighted: View
    peaks: View
    sums: View


def is_token_attention(producer: Operation) -> bool:
    return (
        isinstance(producer, itc.CachedAttentionOp)
        and dtype_of(producer.query) == F32
        and shape_of(producer.query)[2] == 1
    )


def lower_token_attention(planner: KernelPlanner, op: Operation) -> None:
    attention = members_of(op)[0]
    views = [with_dense_rows(planner, planner.view(x)) for x in attention.operands[:3]]
    position, shape = planner.view(attention.operands[3]), shape_of(op.results[0])
    (batch, heads, _, width), key_heads = shape, views[1].shape[1]
    count = planner.threads // gcd(planner.threads, batch * key_heads)
    # A head's peak and sum follow its vectors, so that they cross between cores together.
    memory = View.allocate((count, batch, heads, round_up(width + 2, planner.target.lanes)), F32)
    parts = _Parts(
        *(memory.narrowed(3, *span) for span in ((0, width), (width, 1), (width + 1, 1)))
    )
    grid = (count, batch, key_heads)
    planner.launch("token_attention", grid, _attend, attention, *views, position, parts)
    epilogue = Expression.epilogue(planner, op)
    output = allocate_output(planner, op, (0, 1, 2, 3), shape)
    planner.launch("join_attention", (1,), _join, parts, epilogue, output)


def _attend(
    k: KernelBuilder,
    op: itc.CachedAttentionOp,
    query: View,
    key: View,
    value: View,
    position: View,
    parts: _Parts,
) -> None:
    k.contract = True
    (part, n, key_head), shares = k.task, parts.weighted.shape[0]
    group, most = query.shape[1] // key.shape[1], ceil_div(op.reach, shares)
    filled = checked_position(k, op, position) + 1
    seen = k.least(filled, op.reach)
    share = (seen + shares - 1) // shares
    skipped = k.least(k.position(k.number(share) * k.number(part)), seen)
    first, count = filled - seen + skipped, k.least(share, seen - skipped)
    keys, values = (cache[n, key_head].narrowed(0, first, most) for cache in (key, value))
    weighted, peaks, sums = (
        view[part, n].narrowed(0, key_head * group, group)
        for view in (parts.weighted, parts.peaks, parts.sums)
    )
    scores = k.scratch([group, round_up(most, k.target.lanes)], F32)
    _score(k, op, query[n].narrowed(0, key_head * group, group), keys, values, count, scores)
    for head in k.loop(group):
        peak, total = _exponentiate(k, scores[head], count)
        k.store(peak, peaks, head, 0)
        k.store(total, sums, head, 0)
    # Prefetch the next head's keys, since this thread is likely to take that head.
    _weigh(k, scores, values, count, weighted, key[n, key_head + 1].narrowed(0, first, most))


def _score(
    k: KernelBuilder,
    op: itc.CachedAttentionOp,
    queries: View,
    keys: View,
    values: View,
    count: Position,
    scores: View,
) -> None:
    """Take as many keys at a time as there are lanes, so that one tree adds up all their lanes."""
    lanes, (group, _, depth) = k.target.lanes, queries.shape
    vectors, products = vector_widths(depth, lanes), k.scratch([group, lanes, lanes], F32)
    for key in k.loop(k.least(_KEYS_AHEAD, count)):
        _prefetch_row(k, keys, key)
    for block in k.loop(0, count, lanes):
        for key in k.loop(k.least(lanes, count - block)):
            _prefetch_row(k, keys, k.least(block + key + _KEYS_AHEAD, count - 1))
            _prefetch_row(k, values, block + key)
            loaded = [k.load(keys, block + key, at, lanes=width) for at, width in vectors]
            for head in range(group):
                terms = (
                    k.padded(k.load(queries, head, 0, at, lanes=width) * vector, lanes)
                    for (at, width), vector in zip(vectors, loaded, strict=True)
                )
                k.store(sum(terms, next(terms)), products, head, key, 0)
        is_key = k.lane_numbers(lanes).to(I32) < k.number(count - block).to(I32)
        for head in k.loop(group):
            rows = [k.load(products, head, key, 0, lanes=lanes) for key in range(lanes)]
            score = capped(op, _row_sums(k, rows) * op.scale.value.data)
            k.store(k.select(is_key, score, -inf), scores, head, block)


def _prefetch_row(k: KernelBuilder, cache: View, row: Position) -> None:
    for at in range(0, cache.shape[1], CACHE_LINE // cache.dtype.itemsize):
        k.prefetch(cache, row, at)


def _row_sums(k: KernelBuilder, rows: list[Element]) -> Element:
    """A vector whose lane `i` is the sum of the lanes of `rows[i]`."""
    evens, odds = (range(start, 2 * len(rows), 2) for start in (0, 1))
    while len(rows) > 1:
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


def _weigh(
    k: KernelBuilder, weights: View, values: View, count: Position, weighted: View, next_keys: View
) -> None:
    lanes, (group, features) = k.target.lanes, weighted.shape
    height, width = best_tile(k.target, group, ceil_div(features, lanes))
    for feature, size in k.tiles(features, width * lanes):
        vectors = vector_widths(size, lanes)
        for top, rows in k.tiles(group, height):
            totals = Accumulators(k, [[k.splat(0, F32, n) for _, n in vectors]] * rows)
            for key in k.loop(count):
                _prefetch_row(k, next_keys, key)
                loaded = [k.load(values, key, feature + at, lanes=n) for at, n in vectors]
                for row in range(rows):
                    totals.multiply_add(row, k.load(weights, top + row, key), loaded)
            totals.store(weighted.sliced((top, feature), (rows, size)))


def _join(k: KernelBuilder, parts: _Parts, epilogue: Expression, output: View) -> None:
    k.contract = True
    count, batch, heads, width = parts.weighted.shape
    vectors = vector_widths(width, k.target.lanes)
    for n in k.loop(batch):
        for head in k.loop(heads):
            peak, total = (k.variable(k.constant(start, F32)) for start in (-inf, 0))
            for part in k.loop(count):
                peak.value = k.larger(k.load(parts.peaks, part, n, head, 0), peak.value)
            weighted = Accumulators(k, [[k.splat(0, F32, lanes) for _, lanes in vectors]])
            for part in k.loop(count):
                factor = exp_of_nonpositive(k.load(parts.peaks, part, n, head, 0) - peak.value)
                total.value += factor * k.load(parts.sums, part, n, head, 0)
                own = [
                    k.load(parts.weighted, part, n, head, at, lanes=size) for at, size in vectors
                ]
                weighted.multiply_add(0, factor, own)
            results = [vector * (1 / total.value) for vector in weighted[0]]
            epilogue.finish(k, results, (n, head, 0, 0), output[n, head, 0])
