"""Paged attention for each token by itself, as in decoding, which reads its keys once.

Query heads that share a key head share each load. Blocks of keys are split among tasks, since there
may be fewer key heads than threads. A second kernel merges the blocks.
"""

from dataclasses import dataclass
from math import inf

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I32, I64, shape_of
from itc_mlir.lowering.kernels.attention.keys import KEY_BLOCK
from itc_mlir.lowering.kernels.attention.paged import Pages
from itc_mlir.lowering.kernels.attention.softmax import merged, merged_peak, normalizer, shift_for
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.approximations import exp_of_nonpositive
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.expression import Expression, allocate_output, members_of
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.tiles import Accumulators, best_tile, vector_widths
from itc_mlir.lowering.linalg.cache import capped
from itc_mlir.support.targets import CACHE_LINE

_KEYS_AHEAD = 32


@dataclass(frozen=True)
class _Blocks:
    """Softmax over each block of keys, not yet normalized. Each is `[token, head, block, ...]`."""

    weighted: View
    peaks: View
    sums: View


def lower_token_attention(planner: KernelPlanner, op: Operation) -> None:
    pages, shape = Pages.of(planner, members_of(op)[0]), shape_of(op.results[0])
    (_, heads, tokens, width), key_heads = shape, pages.key.shape[0]
    shares, count = planner.threads if tokens == 1 else key_heads, pages.table.shape[1]
    # A head's peak and sum follow its vectors, so that they cross between cores together.
    row = round_up(width + 2, planner.target.lanes)
    memory = View.allocate((tokens, heads, ceil_div(count, KEY_BLOCK), row), F32)
    spans = (0, width), (width, 1), (width + 1, 1)
    blocks = _Blocks(*(memory.narrowed(3, *span) for span in spans))
    planner.launch("token_attention", (shares, tokens), _attend, pages, shares, blocks)
    epilogue = Expression.epilogue(planner, op)
    output = allocate_output(planner, op, (0, 1, 2, 3), shape)
    planner.launch("join_attention", (tokens,), _join, pages, blocks, epilogue, output)


@dataclass(frozen=True)
class _Rows:
    """A block's keys or values, and the few that follow."""

    cache: View
    slots: View

    def at(self, k: KernelBuilder, number: Position) -> View:
        return self.cache[k.position(k.load(self.slots, number))]


def _attend(k: KernelBuilder, pages: Pages, shares: int, blocks: _Blocks) -> None:
    (share, token), (key_heads, _, depth) = k.task, pages.key.shape
    group, lanes = pages.query.shape[0] // key_heads, k.target.lanes
    sequence, first, stop = map(k.position, pages.span(k, token))
    lowest = k.settled(first // KEY_BLOCK)
    count = k.settled((stop + KEY_BLOCK - 1) // KEY_BLOCK - lowest)
    # The blocks of all the key heads stand in one line, of which each task takes an even share.
    begin, end = (
        k.position(k.number(count * key_heads) * k.number(share + n)) // shares for n in (0, 1)
    )
    slots = k.scratch([KEY_BLOCK + _KEYS_AHEAD + lanes], I64)
    queries, scores = k.scratch([group, depth], F32), k.scratch([group, KEY_BLOCK], F32)
    for key_head in k.loop(key_heads):
        before = k.position(k.number(count) * k.number(key_head))
        own = [k.position(k.maximum(k.number(n - before), 0)) for n in (begin, end)]
        keys, values = (_Rows(cache[key_head], slots) for cache in (pages.key, pages.value))
        for number in k.loop(own[0], k.least(own[1], count)):
            top = k.settled((lowest + number) * KEY_BLOCK)
            start = k.position(k.maximum(k.number(top), k.number(first)))
            used = k.settled(k.least(top + KEY_BLOCK, stop) - start)
            for key in k.loop(used + _KEYS_AHEAD + lanes):
                k.store(pages.slot(k, sequence, k.least(start + key, stop - 1)), slots, key)
            with k.when(k.compare("eq", k.number(number), k.number(own[0]))):
                _begin_head(k, pages, token, key_head * group, queries)
                for rows in keys, values:
                    for key in k.loop(k.least(_KEYS_AHEAD, used)):
                        _prefetch_row(k, rows.at(k, key))
            weighted, peaks, sums = (
                view[token]
                .permuted((1, 0, 2))[lowest + number]
                .narrowed(0, key_head * group, group)
                for view in (blocks.weighted, blocks.peaks, blocks.sums)
            )
            _score(k, pages.op, queries, keys, used, scores)
            for head in k.loop(group):
                for key in k.loop(used) if pages.bias else ():
                    assert pages.bias
                    bias = k.load(pages.bias, key_head * group + head, token, start + key)
                    k.store(k.load(scores, head, key) + bias, scores, head, key)
                _exponentiate(k, scores[head], used, peaks[head])
            _add_up(k, scores, used, sums)
            _weigh(k, scores, values, used, weighted)


def _begin_head(
    k: KernelBuilder, pages: Pages, token: Position, first: Position, queries: View
) -> None:
    for head in k.loop(queries.shape[0]):
        for at, lanes in vector_widths(queries.shape[1], k.target.lanes):
            query = k.load(pages.query, first + head, token, at, lanes=lanes)
            k.store(query * pages.op.scale.value.data, queries, head, at)


def _score(
    k: KernelBuilder,
    op: itc.PagedAttentionOp,
    queries: View,
    keys: _Rows,
    count: Position,
    scores: View,
) -> None:
    """Keys are transposed, so that each has a lane, and its sum keeps the order of the features."""
    lanes, (group, depth) = k.target.lanes, queries.shape
    for first in k.loop(0, count, lanes):
        for key in range(lanes):
            _prefetch_row(k, keys.at(k, first + key + _KEYS_AHEAD))
        rows = [keys.at(k, first + key) for key in range(lanes)]
        totals = [k.variable(k.splat(0, F32, lanes)) for _ in range(group)]
        for at, width in k.tiles(depth, lanes):
            read = (k.broadcast(k.load(row, at, lanes=width).to(F32), width) for row in rows)
            columns = k.transposed([k.padded(part, lanes) for part in read])
            for n, column in enumerate(columns[:width]):
                for head, total in enumerate(totals):
                    total.value = k.fma(k.load(queries, head, at + n), column, total.value)
        is_key = k.lane_numbers(lanes).to(I32) < k.number(count - first).to(I32)
        for head, total in enumerate(totals):
            k.store(k.select(is_key, capped(op, total.value), -inf), scores, head, first)


def _prefetch_row(k: KernelBuilder, row: View) -> None:
    for at in range(0, row.shape[0], CACHE_LINE // row.dtype.itemsize):
        k.prefetch(row, at)


def _exponentiate(k: KernelBuilder, scores: View, count: Position, peak: View) -> None:
    lanes = k.target.lanes
    peaks = k.variable(k.splat(-inf, F32, lanes))
    for at in k.loop(0, count, lanes):
        peaks.value = k.larger(k.load(scores, at, lanes=lanes), peaks.value)
    k.store(highest := k.across_lanes(peaks.value, k.larger), peak, 0)
    shift = shift_for(k, highest)
    for at in k.loop(0, count, lanes):
        k.store(exp_of_nonpositive(k.load(scores, at, lanes=lanes) - shift), scores, at)


def _add_up(k: KernelBuilder, weights: View, count: Position, sums: View) -> None:
    totals = [k.variable(k.constant(0, F32)) for _ in range(weights.shape[0])]
    for key in k.loop(count):
        for head, total in enumerate(totals):
            total.value += k.load(weights, head, key)
    for head, total in enumerate(totals):
        k.store(total.value, sums, head, 0)


def _weigh(k: KernelBuilder, weights: View, values: _Rows, count: Position, weighted: View) -> None:
    lanes, (group, features) = k.target.lanes, weighted.shape
    height, width = best_tile(k.target, group, ceil_div(features, lanes))
    for feature, size in k.tiles(features, width * lanes):
        vectors = vector_widths(size, lanes)
        for top, rows in k.tiles(group, height):
            totals = Accumulators(k, [[k.splat(0, F32, n) for _, n in vectors]] * rows)
            for key in k.loop(count):
                _prefetch_row(k, values.at(k, key + _KEYS_AHEAD).narrowed(0, feature, size))
                value = values.at(k, key)
                loaded = [k.load(value, feature + at, lanes=n).to(F32) for at, n in vectors]
                for row in range(rows):
                    totals.multiply_add(row, k.load(weights, top + row, key), loaded)
            totals.store(weighted.sliced((top, feature), (rows, size)))


def _join(
    k: KernelBuilder, pages: Pages, blocks: _Blocks, epilogue: Expression, output: View
) -> None:
    (_, heads, _, width), (n,) = blocks.weighted.shape, k.task
    vectors = vector_widths(width, k.target.lanes)
    _, first, stop = map(k.position, pages.span(k, n))
    for head in k.loop(heads):
        peak, total = (k.variable(k.constant(start, F32)) for start in (-inf, 0))
        weighted = [k.variable(k.splat(0, F32, lanes)) for _, lanes in vectors]
        for block in k.loop(first // KEY_BLOCK, (stop + KEY_BLOCK - 1) // KEY_BLOCK):
            place = n, head, block
            peak.value, decay, gain = merged_peak(k, peak.value, k.load(blocks.peaks, *place, 0))
            total.value = merged(k, total.value, decay, k.load(blocks.sums, *place, 0), gain)
            for part, (at, lanes) in zip(weighted, vectors, strict=True):
                own = k.load(blocks.weighted, *place, at, lanes=lanes)
                part.value = merged(k, part.value, decay, own, gain)
        factor = normalizer(k, total.value)
        epilogue.finish(
            k, [x.value * factor for x in weighted], (0, head, n, 0), output[0, head, n]
        )
