"""Attention by blocks with a running softmax, so that the scores never leave the cache.

Scores are held as `[keys, queries]`. With queries in the lanes, softmax needs no reduction across
lanes, and keys are only broadcast, so they can stay wherever the projection left them.
"""

from dataclasses import dataclass
from math import inf, nan

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, F32, I32, dtype_of
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, Variable, View
from itc_mlir.lowering.kernels.builder.approximations import exp_of_nonpositive
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.expression import Expression, allocate_output, members_of
from itc_mlir.lowering.kernels.general.copies import in_layout, with_dense_rows
from itc_mlir.lowering.kernels.program import ProgramBuilder
from itc_mlir.lowering.kernels.tiles import Accumulators, best_tile, vector_widths
from itc_mlir.lowering.scalar import Value

_QUERY_VECTORS = 2
_KEY_BLOCK = 128
"""With two vectors of queries, a block's scores take half of a small L1 cache."""


def is_attention(producer: Operation) -> bool:
    return isinstance(producer, itc.AttentionOp) and dtype_of(producer.query) == F32


def lower_attention(program: ProgramBuilder, op: Operation) -> None:
    attention = members_of(op)[0]
    assert isinstance(attention, itc.AttentionOp)
    query, key, value = (with_dense_rows(program, program.view(x)) for x in attention.operands[:3])
    (batch, heads, queries, depth), (_, key_heads, keys, width) = query.shape, value.shape
    mask = _mask_by_key(program, attention, (batch, heads, queries, keys))
    epilogue = Expression.epilogue(program, op)
    output = allocate_output(program, op, (0, 1, 2, 3), (batch, heads, queries, width))
    size = min(_QUERY_VECTORS * program.target.lanes, round_up(queries, program.target.lanes))
    blocks, work = ceil_div(queries, size), batch * heads * queries * keys * (depth + width)
    with program.kernel("attention", (batch, heads, blocks), work) as k:
        k.contract = True
        n, head, block = k.task
        key_head = head // (heads // key_heads)
        scratch = _Scratch(
            queries=k.scratch([depth, size], F32),
            scores=k.scratch([min(keys, _KEY_BLOCK), size], F32),
            weighted=k.scratch([size, width], F32),
            factors=k.scratch([size], F32),
        )
        for start, count in k.tiles(queries, size, k.share(block, blocks, queries, size)):
            state = _QueryBlock(k, attention, scratch, start, count)
            state.load_queries(query[n, head])
            state.attend(key[n, key_head], value[n, key_head], mask and mask[n, head])
            for row in k.loop(count):
                place = (n, head, start + row)
                factor = k.load(scratch.factors, row)
                vectors = [
                    k.load(scratch.weighted, row, at, lanes=lanes) * factor
                    for at, lanes in vector_widths(width, k.target.lanes)
                ]
                epilogue.finish(k, vectors, (*place, 0), output[place])


def _mask_by_key(
    program: ProgramBuilder, op: itc.AttentionOp, scores: tuple[int, ...]
) -> View | None:
    """The mask as `[batch, heads, keys, queries]`, with queries contiguous or broadcast."""
    if op.mask is None:
        return None
    by_key = program.view(op.mask).broadcast_to(scores).permuted((0, 1, 3, 2))
    distinct = by_key.unbroadcast()
    return (
        by_key if distinct.is_dense(3) else in_layout(program, distinct).broadcast_to(by_key.shape)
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
    """A few vectors of queries of one head, on their way through the keys."""

    def __init__(
        self, k: KernelBuilder, op: itc.AttentionOp, scratch: _Scratch, start: Position, count: int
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
            for feature, width in k.tiles(queries.shape[1], self.lanes):
                rows = [
                    self._widened(k.load(queries, self.start + first + row, feature, lanes=width))
                    for row in range(count)
                ]
                columns = k.transposed(rows + [self.zero] * (self.lanes - count))
                for offset, column in enumerate(columns[:width]):
                    k.store(column * scale, self.scratch.queries, feature + offset, first)

    def attend(self, keys: View, values: View, mask: View | None) -> None:
        k, length = self.k, keys.shape[0]
        for row in k.loop(self.count):
            for at, lanes in vector_widths(values.shape[1], self.lanes):
                k.store(k.constant(0, F32), self.scratch.weighted, row, at, lanes=lanes)
        seen = length if self.op.causal is None else k.least(self.start + self.count, length)
        for first, count in k.tiles(length, _KEY_BLOCK, Span(0, seen)):
            before = [peak.value for peak in self.peaks]
            self._score(keys, mask, first, count)
            self._exponentiate(before, count)
            self._weigh(values.narrowed(0, first, count))
        if_blind = 0 if self.op.nan_if_blind is None else nan
        for (at, _), total in zip(self.vectors, self.sums, strict=True):
            factor = k.select(k.compare("eq", total.value, 0), if_blind, 1 / total.value)
            k.store(factor, self.scratch.factors, at)

    def _score(self, keys: View, mask: View | None, first: Position, count: int) -> None:
        k, scratch = self.k, self.scratch
        height, width = best_tile(k.target, count, len(self.vectors), weights_in_l1=True)
        for column in range(0, len(self.vectors), width):
            vectors, peaks = (
                self.vectors[column : column + width],
                self.peaks[column : column + width],
            )
            for top, rows in k.tiles(count, height):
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

    def _masked(self, score: Value, mask: View | None, key: Position, at: int, lanes: int) -> Value:
        k = self.k
        if mask is not None:
            term = k.load(mask, key, self.start + at, lanes=lanes)
            term = k.select(term, k.constant(0, F32), -inf) if term.dtype == BOOL else term
            score += self._widened(term)
        if self.op.causal is not None:
            lead = k.number(key - self.start - at).to(I32)
            score = k.select(k.lane_numbers(self.lanes).to(I32) >= lead, score, -inf)
        return score

    def _exponentiate(self, peaks_before: list[Value], count: int) -> None:
        k, scores = self.k, self.scratch.scores
        # Until a query has seen a key its peak is -inf, and subtracting that would give NaN.
        shifts = [k.select(k.compare("eq", p.value, -inf), 0, p.value) for p in self.peaks]
        columns: list[tuple[int, Value, Variable]] = [
            (at, shift, total)
            for (at, _), shift, total in zip(self.vectors, shifts, self.sums, strict=True)
        ]
        for (at, shift, total), before in zip(columns, peaks_before, strict=True):
            decay = exp_of_nonpositive(before - shift)
            k.store(decay, self.scratch.factors, at)
            total.value *= decay
        for key in k.loop(count):
            for at, shift, total in columns:
                weight = exp_of_nonpositive(k.load(scores, key, at, lanes=self.lanes) - shift)
                k.store(weight, scores, key, at)
                total.value += weight

    def _weigh(self, values: View) -> None:
        k, scratch, (keys, features) = self.k, self.scratch, values.shape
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
                for key in k.loop(keys):
                    loaded = [k.load(values, key, at, lanes=lanes) for at, lanes in vectors]
                    for row in range(rows):
                        totals.multiply_add(row, k.load(scratch.scores, key, top + row), loaded)
                totals.store(scratch.weighted.sliced((top, feature), (rows, count)))

    def _widened(self, x: Value) -> Value:
        return self.k.padded(x, self.lanes)
