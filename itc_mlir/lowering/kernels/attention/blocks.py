"""Blockwise attention with an online softmax, so that the scores stay in the CPU cache.

Scores are stored as `[keys, queries]` and vectorized over queries. Softmax then needs no cross-lane
reduction, and keys are only broadcast, so they need no repacking after their projection.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import inf, nan

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, F32, I32, I64, dtype_of, shape_of
from itc_mlir.lowering.kernels.attention.paged import (
    KEY_BLOCK,
    KeyBlock,
    Pages,
    is_paged,
    paged_blocks,
)
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, Variable, View
from itc_mlir.lowering.kernels.builder.approximations import exp_of_nonpositive
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.expression import Expression, allocate_output, members_of
from itc_mlir.lowering.kernels.general.copies import in_layout, with_dense_rows, with_padded_rows
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.tiles import Accumulators, best_tile, vector_widths
from itc_mlir.lowering.linalg.cache import capped
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.sizes import is_fixed

_QUERY_VECTORS = 2
_Attention = itc.AttentionOp | itc.PagedAttentionOp


@dataclass(frozen=True)
class _Operands:
    op: itc.AttentionOp
    query: View
    key: View
    value: View
    mask: View | None


def is_attention(producer: Operation) -> bool:
    if not isinstance(producer, itc.AttentionOp) or dtype_of(producer.query) != F32:
        return False
    (_, heads, _, depth), (_, key_heads, _, width) = map(shape_of, producer.operands[0:3:2])
    return is_fixed(heads // key_heads, depth, width)


def is_prompt_attention(producer: Operation) -> bool:
    """Queries share their keys only if they are of one sequence."""
    return (
        is_paged(producer)
        and shape_of(producer.operands[3])[0] == 1 != shape_of(producer.operands[0])[2]
    )


def lower_attention(planner: KernelPlanner, op: Operation) -> None:
    attention, shape = members_of(op)[0], shape_of(op.results[0])
    (batch, heads, queries, width), depth = shape, shape_of(attention.operands[0])[3]
    if isinstance(attention, itc.AttentionOp):
        query, key, value = (
            with_dense_rows(planner, planner.view(x)) for x in attention.operands[:3]
        )
        mask = _mask_by_key(planner, attention, (*shape[:3], keys := key.shape[2]))
        given = _Operands(attention, query, key, value, mask)
    else:
        given = Pages.of(planner, attention)
        keys = given.table.shape[1]
    epilogue = Expression.epilogue(planner, op)
    output = allocate_output(planner, op, (0, 1, 2, 3), shape)
    size = _QUERY_VECTORS * planner.target.lanes
    size = min(size, round_up(queries, planner.target.lanes)) if is_fixed(queries) else size
    grid = (batch, heads, ceil_div(queries, size))
    work = batch * heads * queries * keys * (depth + width)
    planner.launch("attention", grid, _attend, given, size, epilogue, output, multiply_adds=work)


def _attend(
    k: KernelBuilder, given: _Operands | Pages, size: int, epilogue: Expression, output: View
) -> None:
    k.contract = True
    (heads, queries, depth), (key_heads, keys, width) = (
        given.query.shape[-3:],
        given.value.shape[-3:],
    )
    n, head, block = k.task
    key_head, is_short = (
        head // (heads // key_heads),
        isinstance(given, _Operands) and is_fixed(keys),
    )
    scratch = _Scratch(
        queries=k.scratch([depth, size], F32),
        scores=k.scratch([min(keys, KEY_BLOCK) if is_short else KEY_BLOCK, size], F32),
        weighted=k.scratch([size, width], F32),
        factors=k.scratch([size], F32),
    )
    # Where their number varies, the last query is repeated to fill its vector.
    padded = queries if is_fixed(queries) else round_up(queries, k.target.lanes)
    share = k.share(block, ceil_div(queries, size), padded, size)
    for start, count in k.tiles(padded, size, share):
        state = _QueryBlock(k, given.op, scratch, start, count)
        if isinstance(given, Pages):
            state.load_queries(given.query[head])
            state.attend(paged_blocks(k, given, head, key_head, start, count))
        else:
            state.load_queries(given.query[n, head])
            state.attend(_dense_blocks(k, given, key_head, start, count))
        for row in k.loop(count if is_fixed(queries) else k.least(count, queries - start)):
            place = (n, head, start + row)
            factor = k.load(scratch.factors, row)
            vectors = [
                k.load(scratch.weighted, row, at, lanes=lanes) * factor
                for at, lanes in vector_widths(width, k.target.lanes)
            ]
            epilogue.finish(k, vectors, (*place, 0), output[place])


def _dense_blocks(
    k: KernelBuilder, given: _Operands, key_head: Position, start: Position, count: int
) -> Iterator[KeyBlock]:
    (n, head, _), length, lanes = k.task, given.key.shape[2], k.target.lanes
    keys, values, mask = (
        given.key[n, key_head],
        given.value[n, key_head],
        given.mask and given.mask[n, head],
    )
    stop = length if given.op.causal is None else k.least(start + count, length)
    is_padding = mask is not None and mask.strides[1] == 0
    if mask and is_padding:
        mask, needed = _padding(k, mask, keys, values)
        stop = k.least(stop, needed)

    def masked(first: Position, score: Element, key: Position, at: int, width: int) -> Element:
        if mask is not None:
            term = k.load(mask, first + key, start + at, lanes=width)
            score += k.padded(_additive(k, term), lanes)
        if given.op.causal is None:
            return score
        lead = k.number(first + key - start - at).to(I32)
        return k.select(k.lane_numbers(lanes).to(I32) >= lead, score, -inf)

    blocks = (
        k.tiles(length, KEY_BLOCK, Span(0, stop))
        if is_fixed(length)
        else ((at, KEY_BLOCK) for at in k.loop(0, stop, KEY_BLOCK))
    )
    for first, size in blocks:
        used = size if is_fixed(length) and not is_padding else k.least(size, stop - first)
        key, value = (x.narrowed(0, first, size) for x in (keys, values))
        yield KeyBlock(key, value, used, partial(masked, first), is_whole=is_fixed(length))


def _additive(k: KernelBuilder, mask: Element) -> Element:
    return k.select(mask, k.constant(0, F32), -inf) if mask.dtype == BOOL else mask


def _padding(k: KernelBuilder, mask: View, keys: View, values: View) -> tuple[View, Position]:
    """A mask that all queries share, as terms to add, and the keys up to the last that counts."""
    length, lanes = mask.shape[0], k.target.lanes
    terms, shown = k.scratch([length, 1], F32), k.variable(k.splat(0, I32, lanes))
    for at, count in k.tiles(length, lanes):
        term = k.broadcast(_additive(k, k.load(mask.permuted((1, 0)), 0, at, lanes=count)), count)
        k.store(term, terms.in_shape(length), at)
        ends = k.lane_numbers(count).to(I32) + k.number(at + 1).to(I32)
        ends = k.select(k.compare("eq", term, -inf), 0, ends)
        shown.value = k.maximum(shown.value, k.padded(ends, lanes))
    needed = k.across_lanes(shown.value, k.maximum).to(I64)
    # As in PyTorch, a NaN or an infinity spoils the result even from behind the mask.
    zeros = k.variable(k.splat(0, F32, lanes))
    for key in k.loop(k.position(needed), length):
        parts = [
            k.padded(k.load(rows, key, at, lanes=count), lanes)
            for rows in (keys, values)
            for at, count in vector_widths(rows.shape[1], lanes)
        ]
        zeros.value = k.fma(sum(parts[1:], parts[0]), 0, zeros.value)
    is_finite = k.across_lanes(k.compare("eq", zeros.value, 0), Element.__and__)
    return terms.broadcast_to(mask.shape), k.position(k.select(is_finite, needed, k.number(length)))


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
    ) -> None:
        self.k, self.op, self.scratch, self.start, self.count = k, op, scratch, start, count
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

    def attend(self, blocks: Iterator[KeyBlock]) -> None:
        k = self.k
        for row in k.loop(self.count):
            for at, lanes in vector_widths(self.scratch.weighted.shape[1], self.lanes):
                k.store(k.constant(0, F32), self.scratch.weighted, row, at, lanes=lanes)
        for block in blocks:
            before = [peak.value for peak in self.peaks]
            self._score(block)
            self._exponentiate(before, block.count)
            self._weigh(block.values, block.count)
        is_strict = isinstance(self.op, itc.AttentionOp) and self.op.nan_if_blind is not None
        if_blind = nan if is_strict else 0
        for (at, _), total in zip(self.vectors, self.sums, strict=True):
            factor = k.select(k.compare("eq", total.value, 0), if_blind, 1 / total.value)
            k.store(factor, self.scratch.factors, at)

    def _score(self, block: KeyBlock) -> None:
        k, scratch, keys, size = self.k, self.scratch, block.keys, block.keys.shape[0]
        height, width = best_tile(k.target, size, len(self.vectors), weights_in_l1=True)
        for column in range(0, len(self.vectors), width):
            vectors, peaks = (
                self.vectors[column : column + width],
                self.peaks[column : column + width],
            )
            extent = size if block.is_whole else block.count
            for top, rows in k.tiles(extent, height, Span(0, block.count)):
                totals = Accumulators(k, [[self.zero] * len(vectors)] * rows)
                for feature in k.loop(keys.shape[1]):
                    queries = [
                        k.load(scratch.queries, feature, at, lanes=self.lanes) for at, _ in vectors
                    ]
                    for row in range(rows):
                        totals.multiply_add(row, k.load(keys, top + row, feature), queries)
                for row in range(rows):
                    for score, (at, lanes), peak in zip(totals[row], vectors, peaks, strict=True):
                        masked = block.masked(capped(self.op, score), top + row, at, lanes)
                        k.store(masked, scratch.scores, top + row, at)
                        peak.value = k.larger(masked, peak.value)

    def _exponentiate(self, peaks_before: list[Element], count: Position) -> None:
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
        width = len(columns) * self.lanes
        for first, keys in k.tiles(count, 2):
            rows = [k.load(scores, first + key, 0, lanes=width) for key in range(keys)]
            weights = exp_of_nonpositive(k.concat(rows) - k.concat(shifts * keys))
            for number, (key, (at, _, total)) in enumerate(product(range(keys), columns)):
                weight = k.take(weights, self.lanes, number * self.lanes)
                k.store(weight, scores, first + key, at)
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
