"""Blockwise attention with an online softmax, so that the scores stay in the CPU cache.

Scores are stored as `[keys, queries]` and vectorized over queries. Softmax then needs no cross-lane
reduction, and keys are only broadcast, so they need no repacking after their projection.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, nan

from xdsl.dialects import math
from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, F32, I32, dtype_of, shape_of
from itc_mlir.lowering.kernels.attention.cache import checked_position
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, Variable, View
from itc_mlir.lowering.kernels.builder.approximations import exp_of_nonpositive
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.expression import Expression, allocate_output, members_of
from itc_mlir.lowering.kernels.general.copies import in_layout, with_dense_rows, with_padded_rows
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.tiles import Accumulators, best_tile, vector_widths
from itc_mlir.lowering.scalar import Element
from itc_mlir.sizes import Dim, is_fixed

_QUERY_VECTORS = 2
_KEY_BLOCK = 128
"""With two vectors of queries, a block's scores take half of a small L1 cache."""


_Attention = itc.AttentionOp | itc.CachedAttentionOp


@dataclass(frozen=True)
class _Operands:
    query: View
    key: View
    value: View
    mask: View | None
    position: View | None


def is_attention(producer: Operation) -> bool:
    if not isinstance(producer, _Attention) or dtype_of(producer.query) != F32:
        return False
    (_, heads, _, depth), (_, key_heads, _, width) = map(shape_of, producer.operands[0:3:2])
    return is_fixed(heads // key_heads, depth, width)


def lower_attention(planner: KernelPlanner, op: Operation) -> None:
    attention = members_of(op)[0]
    assert isinstance(attention, _Attention)
    query, key, value = (with_dense_rows(planner, planner.view(x)) for x in attention.operands[:3])
    (batch, heads, queries, depth), (_, _, keys, width) = query.shape, value.shape
    if isinstance(attention, itc.AttentionOp):
        mask, position = _mask_by_key(planner, attention, (batch, heads, queries, keys)), None
    else:
        mask, position = None, planner.view(attention.position)
    operands, epilogue = (
        _Operands(query, key, value, mask, position),
        Expression.epilogue(planner, op),
    )
    output = allocate_output(planner, op, (0, 1, 2, 3), (batch, heads, queries, width))
    size = _QUERY_VECTORS * planner.target.lanes
    size = min(size, round_up(queries, planner.target.lanes)) if is_fixed(queries) else size
    grid = (batch, heads, ceil_div(queries, size))
    work = batch * heads * queries * keys * (depth + width)
    arguments = attention, operands, size, epilogue, output
    planner.launch("attention", grid, _attend, *arguments, multiply_adds=work)


def capped(op: _Attention, score: Element) -> Element:
    if isinstance(op, itc.AttentionOp) or op.softcap is None:
        return score
    return (score / op.softcap.value.data).apply(math.TanhOp) * op.softcap.value.data


def _attend(
    k: KernelBuilder,
    op: _Attention,
    given: _Operands,
    size: int,
    epilogue: Expression,
    output: View,
) -> None:
    k.contract = True
    (_, heads, queries, depth), (_, key_heads, keys, width) = given.query.shape, given.value.shape
    n, head, block = k.task
    key_head, past = head // (heads // key_heads), 0
    if isinstance(op, itc.CachedAttentionOp) and given.position is not None:
        past = checked_position(k, op, given.position)
    scratch = _Scratch(
        queries=k.scratch([depth, size], F32),
        scores=k.scratch([min(keys, _KEY_BLOCK) if is_fixed(keys) else _KEY_BLOCK, size], F32),
        weighted=k.scratch([size, width], F32),
        factors=k.scratch([size], F32),
    )
    # Where their number varies, the last query is repeated to fill its vector.
    padded = queries if is_fixed(queries) else round_up(queries, k.target.lanes)
    share = k.share(block, ceil_div(queries, size), padded, size)
    for start, count in k.tiles(padded, size, share):
        state = _QueryBlock(k, op, scratch, start, count, past)
        state.load_queries(given.query[n, head])
        mask = given.mask and given.mask[n, head]
        state.attend(given.key[n, key_head], given.value[n, key_head], mask)
        for row in k.loop(count if is_fixed(queries) else k.least(count, queries - start)):
            place = (n, head, start + row)
            factor = k.load(scratch.factors, row)
            vectors = [
                k.load(scratch.weighted, row, at, lanes=lanes) * factor
                for at, lanes in vector_widths(width, k.target.lanes)
            ]
            epilogue.finish(k, vectors, (*place, 0), output[place])


def _mask_by_key(
    planner: KernelPlanner, op: itc.AttentionOp, scores: tuple[int, ...]
) -> View | None:
    """The mask as `[batch, heads, keys, queries]`, with queries contiguous or broadcast."""
    if op.mask is None:
        return None
    by_key = planner.view(op.mask).broadcast_to(scores).permuted((0, 1, 3, 2))
    distinct = by_key.unbroadcast()
    if not is_fixed(distinct.shape[3]):
        return with_padded_rows(planner, distinct, planner.target.lanes).broadcast_to(by_key.shape)
    return (
        by_key if distinct.is_dense(3) else in_layout(planner, distinct).broadcast_to(by_key.shape)
    )


@dataclass(frozen=True)
class _Scratch:
    queries: View
    """Transposed and scaled."""
    scores: View
    weighted: View
    """The weighted sum of the values so far."""
    factors: View
    """What each query's weighted sum must be multiplied by next."""


class _QueryBlock:
    """The online softmax state of a few vectors of queries from one head."""

    def __init__(
        self,
        k: KernelBuilder,
        op: _Attention,
        scratch: _Scratch,
        start: Position,
        count: int,
        past: Position,
    ) -> None:
        self.k, self.op, self.scratch, self.start, self.count = k, op, scratch, start, count
        self.own_key = past + start
        """The key that stands where the first query does."""
        self.causal = isinstance(op, itc.CachedAttentionOp) or op.causal is not None
        self.lanes = k.target.lanes
        self.vectors = vector_widths(count, self.lanes)
        self.zero = k.splat(0, F32, self.lanes)
        self.peaks = [k.variable(k.splat(-inf, F32, self.lanes)) for _ in self.vectors]
        self.sums = [k.variable(self.zero) for _ in self.vectors]

    def load_queries(self, queries: View) -> None:
        k, scale = self.k, self.op.scale.value.data
        for first, count in self.vectors:
            numbers = [self.start + first + row for row in range(count)]
            if not is_fixed(queries.shape[0]):
                numbers = [k.least(number, queries.shape[0] - 1) for number in numbers]
            for feature, width in k.tiles(queries.shape[1], self.lanes):
                rows = [self._widened(k.load(queries, n, feature, lanes=width)) for n in numbers]
                columns = k.transposed(rows + [self.zero] * (self.lanes - count))
                for offset, column in enumerate(columns[:width]):
                    k.store(column * scale, self.scratch.queries, feature + offset, first)

    def attend(self, keys: View, values: View, mask: View | None) -> None:
        k, length = self.k, keys.shape[0]
        for row in k.loop(self.count):
            for at, lanes in vector_widths(values.shape[1], self.lanes):
                k.store(k.constant(0, F32), self.scratch.weighted, row, at, lanes=lanes)
        for first, size, count in self._key_blocks(length):
            before = [peak.value for peak in self.peaks]
            self._score(keys, mask, first, size, count)
            self._exponentiate(before, count, size)
            self._weigh(values.narrowed(0, first, size), count)
        is_strict = isinstance(self.op, itc.AttentionOp) and self.op.nan_if_blind is not None
        if_blind = nan if is_strict else 0
        for (at, _), total in zip(self.vectors, self.sums, strict=True):
            factor = k.select(k.compare("eq", total.value, 0), if_blind, 1 / total.value)
            k.store(factor, self.scratch.factors, at)

    def _key_blocks(self, length: Dim) -> Iterator[tuple[Position, int, Position]]:
        """The start and the size of each block, and how many of its keys count."""
        k, span = self.k, self._key_span(length)
        if not is_fixed(length):
            for first in k.loop(span.start, span.stop, _KEY_BLOCK):
                yield first, _KEY_BLOCK, k.least(_KEY_BLOCK, span.stop - first)
            return
        cached = isinstance(self.op, itc.CachedAttentionOp)
        for first, size in k.tiles(length, _KEY_BLOCK, span):
            yield first, size, k.least(size, span.stop - first) if cached else size

    def _key_span(self, length: int) -> Span:
        """From the start of the first block that any of the queries sees, to the last key."""
        k, start = self.k, 0
        if isinstance(self.op, itc.CachedAttentionOp) and self.op.reach < length:
            hidden = self.own_key - k.least(self.own_key, self.op.reach - 1)
            start = hidden // _KEY_BLOCK * _KEY_BLOCK
        return Span(start, k.least(self.own_key + self.count, length) if self.causal else length)

    def _score(
        self, keys: View, mask: View | None, first: Position, size: int, count: Position
    ) -> None:
        """Score at least `count` keys of a block of `size`."""
        k, scratch = self.k, self.scratch
        height, width = best_tile(k.target, size, len(self.vectors), weights_in_l1=True)
        for column in range(0, len(self.vectors), width):
            vectors, peaks = (
                self.vectors[column : column + width],
                self.peaks[column : column + width],
            )
            for top, rows in k.tiles(
                size if is_fixed(keys.shape[0]) else count, height, Span(0, count)
            ):
                totals = Accumulators(k, [[self.zero] * len(vectors)] * rows)
                for feature in k.loop(keys.shape[1]):
                    queries = [
                        k.load(scratch.queries, feature, at, lanes=self.lanes) for at, _ in vectors
                    ]
                    for row in range(rows):
                        totals.multiply_add(row, k.load(keys, first + top + row, feature), queries)
                for row in range(rows):
                    for score, (at, lanes), peak in zip(totals[row], vectors, peaks, strict=True):
                        masked = self._masked(score, mask, first + top + row, at, lanes)
                        k.store(masked, scratch.scores, top + row, at)
                        peak.value = k.larger(masked, peak.value)

    def _masked(
        self, score: Element, mask: View | None, key: Position, at: int, lanes: int
    ) -> Element:
        k, score = self.k, capped(self.op, score)
        if mask is not None:
            term = k.load(mask, key, self.start + at, lanes=lanes)
            term = k.select(term, k.constant(0, F32), -inf) if term.dtype == BOOL else term
            score += self._widened(term)
        if self.causal:
            lead, queries = (
                k.number(key - self.own_key - at).to(I32),
                k.lane_numbers(self.lanes).to(I32),
            )
            sees = queries >= lead
            if isinstance(self.op, itc.CachedAttentionOp) and self.op.window is not None:
                sees &= queries < lead + self.op.reach
            score = k.select(sees, score, -inf)
        return score

    def _exponentiate(self, peaks_before: list[Element], count: Position, size: int) -> None:
        k, scores = self.k, self.scratch.scores
        # Until a query has seen a key its peak is -inf, and subtracting that would give NaN.
        shifts = [k.select(k.compare("eq", p.value, -inf), 0, p.value) for p in self.peaks]
        columns: list[tuple[int, Element, Variable]] = [
            (at, shift, total)
            for (at, _), shift, total in zip(self.vectors, shifts, self.sums, strict=True)
        ]
        for (at, shift, total), before in zip(columns, peaks_before, strict=True):
            decay = exp_of_nonpositive(before - shift)
            k.store(decay, self.scratch.factors, at)
            total.value *= decay
        for key in k.loop(count, usually=size):
            for at, shift, total in columns:
                weight = exp_of_nonpositive(k.load(scores, key, at, lanes=self.lanes) - shift)
                k.store(weight, scores, key, at)
                total.value += weight

    def _weigh(self, values: View, keys: Position) -> None:
        k, scratch, features = self.k, self.scratch, values.shape[1]
        height, width = best_tile(k.target, self.count, ceil_div(features, self.lanes), True)
        for feature, count in k.tiles(features, width * self.lanes):
            vectors = [(feature + at, lanes) for at, lanes in vector_widths(count, self.lanes)]
            for top, rows in k.tiles(self.count, height):
                decayed = [
                    [
                        k.load(scratch.weighted, top + row, at, lanes=lanes)
                        * k.load(scratch.factors, top + row)
                        for at, lanes in vectors
                    ]
                    for row in range(rows)
                ]
                totals = Accumulators(k, decayed)
                for key in k.loop(keys, usually=values.shape[0]):
                    loaded = [k.load(values, key, at, lanes=lanes) for at, lanes in vectors]
                    for row in range(rows):
                        totals.multiply_add(row, k.load(scratch.scores, key, top + row), loaded)
                totals.store(scratch.weighted.sliced((top, feature), (rows, count)))

    def _widened(self, x: Element) -> Element:
        return self.k.padded(x, self.lanes)
