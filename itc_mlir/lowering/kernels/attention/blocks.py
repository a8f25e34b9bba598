"""Attention on one block of keys at a time, so that the scores stay in the CPU cache.

Scores are stored as `[keys, queries]` and vectorized over queries. Softmax then needs no cross-lane
reduction, and keys are only broadcast, so they need no repacking after their projection.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import gcd, inf, nan, prod

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, dtype_of, shape_of
from itc_mlir.lowering.kernels.attention.dense import Operands, Sequence, StagedHead
from itc_mlir.lowering.kernels.attention.keys import KEY_BLOCK, TALLEST_TILE, KeyBlock
from itc_mlir.lowering.kernels.attention.paged import Pages, is_paged, paged_blocks
from itc_mlir.lowering.kernels.attention.softmax import merged, merged_peak, normalizer, shift_for
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, View
from itc_mlir.lowering.kernels.builder.approximations import exp_of_nonpositive
from itc_mlir.lowering.kernels.builder.index import Index, ceil_div, round_up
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
from itc_mlir.support.sizes import Dim, greatest, is_fixed, least

_MOST_QUERIES, _MOST_QUERY_VECTORS = 32, 3
"""In a block of queries."""
_QUERIES_PER_TASK, _TASKS_PER_THREAD = 384, 4
"""A task copies its head's keys, which takes about as long as attending with four queries."""
_Dense = itc.AttentionOp | itc.PackedAttentionOp
_Attention = _Dense | itc.PagedAttentionOp


def is_attention(producer: Operation) -> bool:
    if not isinstance(producer, _Dense) or dtype_of(producer.query) != F32:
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
    attention, shape, lanes = members_of(op)[0], shape_of(op.results[0]), planner.target.lanes
    if isinstance(attention, _Dense):
        given = Operands.of(planner, attention)
        batch, heads, queries, keys = given.scores
    else:
        given = Pages.of(planner, attention)
        batch, heads, queries, keys = *shape[:3], given.table.shape[1]
    size = min(_MOST_QUERY_VECTORS * lanes, _MOST_QUERIES)
    size = min(size, round_up(queries, lanes)) if is_fixed(queries) else size
    parts = ceil_div(queries, size)
    if isinstance(given, Operands):
        parts = least(parts, _shares(planner.threads, batch, heads, queries))
    epilogue = Expression.epilogue(planner, op)
    output = allocate_output(planner, op, (0, 1, 2, 3), shape)
    planner.launch(
        "attention",
        (batch, heads, parts),
        _attend,
        *(given, size, parts, epilogue, output),
        multiply_adds=prod(shape[:3]) * keys * (given.query.shape[-1] + shape[3]),
    )


def _shares(threads: int, batch: Dim, heads: Dim, queries: Dim) -> Dim:
    """How many tasks share a head's queries, so that every thread gets as many."""
    if threads == 1:
        return 1
    even = threads // gcd(threads, heads if is_fixed(heads) else 1)
    even = least(even, ceil_div(_TASKS_PER_THREAD * threads, greatest(1, batch * heads)))
    return even * ceil_div(queries, _QUERIES_PER_TASK)


def _attend(
    k: KernelBuilder,
    given: Operands | Pages,
    size: int,
    parts: Dim,
    epilogue: Expression,
    output: View,
) -> None:
    k.contract = isinstance(given, Operands)  # Over a cache, the token's kernel must round alike.
    (heads, most, depth), (n, head, part) = given.query.shape[-3:], k.task
    key_head, lanes = head // (heads // given.value.shape[-3]), k.target.lanes
    if isinstance(given, Pages):
        rows, blocks = given.query[head], partial(paged_blocks, k, given, head, key_head)
        sequence, width = Sequence(n, 0, most, 0), given.value.shape[2]
    else:
        sequence, most = given.sequence(k, n), given.scores[2]
        staged = StagedHead(k, given, sequence, key_head)
        rows = given.query[sequence.sample, head].narrowed(0, sequence.start, sequence.queries)
        blocks, width = staged.blocks, staged.values.shape[1]
    scratch = _Scratch(
        queries=k.scratch([depth, size], F32),
        scores=k.scratch([KEY_BLOCK, size], F32),
        weighted=k.scratch([size, width], F32),
        factors=k.scratch([size], F32),
        gains=k.scratch([size], F32),
    )
    # Where their number varies, the last query is repeated to fill its vector.
    queries = sequence.queries
    is_exact = not isinstance(queries, Index) and is_fixed(queries)
    padded, longest = (count if is_exact else round_up(count, lanes) for count in (queries, most))
    # The tasks take turns, since later queries of a causal head see more keys.
    for turn in k.loop((ceil_div(queries, size) - part + parts - 1) // parts):
        first = k.settled((part + turn * parts) * size)
        for start, count in k.tiles(longest, size, Span(first, k.least(first + size, padded))):
            real = count if is_exact else k.least(count, queries - start)
            state = _QueryBlock(k, given.op, scratch, count, real)
            state.load_queries(rows, start)
            state.attend(blocks(start, count))
            for row in k.loop(real):
                place = sequence.sample, head, sequence.start + start + row
                factor = k.load(scratch.factors, row)
                vectors = [
                    k.load(scratch.weighted, row, at, lanes=used) * factor
                    for at, used in vector_widths(output.shape[3], lanes)
                ]
                epilogue.finish(k, vectors, (*place, 0), output[place])


@dataclass(frozen=True)
class _Scratch:
    queries: View
    """Transposed and scaled."""
    scores: View
    weighted: View
    """The weighted sum of the values so far."""
    factors: View
    """What each query's weighted sum must be multiplied by next."""
    gains: View
    """The same for the weighted sum of the latest block."""


class _QueryBlock:
    """The softmax state of a few vectors of queries from one head."""

    def __init__(
        self,
        k: KernelBuilder,
        op: _Attention,
        scratch: _Scratch,
        count: int,
        real: Position,
    ) -> None:
        """Of the `count` queries, those past the first `real` only fill a vector."""
        self.k, self.op, self.scratch, self.count, self.real = k, op, scratch, count, real
        self.lanes = k.target.lanes
        self.vectors = range(0, count, self.lanes)
        self.zero = k.splat(0, F32, self.lanes)
        self.peaks = [k.variable(k.splat(-inf, F32, self.lanes)) for _ in self.vectors]
        self.sums = [k.variable(self.zero) for _ in self.vectors]

    def load_queries(self, queries: View, start: Position) -> None:
        k, scale = self.k, self.op.scale.value.data
        for first in k.loop(0, self.count, self.lanes):
            for feature, column in k.columns(queries, start + first):
                k.store(column * scale, self.scratch.queries, feature, first)

    def attend(self, blocks: Iterator[KeyBlock]) -> None:
        k = self.k
        for row in k.loop(self.count):
            for at, lanes in vector_widths(self.scratch.weighted.shape[1], self.lanes):
                k.store(k.constant(0, F32), self.scratch.weighted, row, at, lanes=lanes)
        for block in blocks:
            self._exponentiate(self._score(block), block.count)
            self._weigh(block.values, block.count)
        is_strict = isinstance(self.op, _Dense) and self.op.nan_if_blind is not None
        if_blind = nan if is_strict else 0
        for at, total in zip(self.vectors, self.sums, strict=True):
            k.store(normalizer(k, total.value, if_blind), self.scratch.factors, at)

    def _score(self, block: KeyBlock) -> list[Element]:
        """Gives the peaks."""
        k, scratch, keys = self.k, self.scratch, block.keys
        peaks = [k.variable(k.splat(-inf, F32, self.lanes)) for _ in self.vectors]
        height = min(most_rows(k.target, len(self.vectors)), TALLEST_TILE)
        for top in k.loop(0, block.count, height, usually=KEY_BLOCK // height):
            totals = Accumulators(k, [[self.zero] * len(self.vectors)] * height)
            for feature in k.loop(keys.shape[1]):
                queries = [
                    k.load(scratch.queries, feature, at, lanes=self.lanes) for at in self.vectors
                ]
                for row in range(height):
                    totals.multiply_add(row, k.load(keys, top + row, feature), queries)
            for row in range(height):
                for score, at, peak in zip(totals[row], self.vectors, peaks, strict=True):
                    masked = block.masked(capped(self.op, score), top + row, at)
                    k.store(masked, scratch.scores, top + row, at)
                    peak.value = k.larger(masked, peak.value)
        return [peak.value for peak in peaks]

    def _exponentiate(self, peaks: list[Element], count: Position) -> None:
        k, scores, shifts = self.k, self.scratch.scores, [shift_for(self.k, x) for x in peaks]
        sums = [k.variable(self.zero) for _ in self.vectors]
        columns = [*zip(self.vectors, sums, strict=True)]
        width = len(columns) * self.lanes
        for first, keys in k.tiles(count, 2):
            rows = [k.load(scores, first + key, 0, lanes=width) for key in range(keys)]
            weights = exp_of_nonpositive(k.concat(rows) - k.concat(shifts * keys))
            for number, (key, (at, total)) in enumerate(product(range(keys), columns)):
                weight = k.take(weights, self.lanes, number * self.lanes)
                k.store(weight, scores, first + key, at)
                total.value += weight
        for (at, own), new, peak, total in zip(columns, peaks, self.peaks, self.sums, strict=True):
            peak.value, decay, gain = merged_peak(k, peak.value, new)
            total.value = merged(k, total.value, decay, own.value, gain)
            k.store(decay, self.scratch.factors, at)
            k.store(gain, self.scratch.gains, at)

    def _weigh(self, values: View, keys: Position) -> None:
        k, scratch, features = self.k, self.scratch, values.shape[1]
        height, width = best_tile(k.target, self.count, ceil_div(features, self.lanes), True)
        for feature, count in k.tiles(features, width * self.lanes):
            vectors = [(feature + at, lanes) for at, lanes in vector_widths(count, self.lanes)]
            for top, rows in k.tiles(self.count, height, Span(0, self.real)):
                totals = Accumulators(k, [[k.splat(0, F32, n) for _, n in vectors]] * rows)
                for key in k.loop(keys, usually=values.shape[0]):
                    loaded = [k.load(values, key, at, lanes=lanes) for at, lanes in vectors]
                    for row in range(rows):
                        totals.multiply_add(row, k.load(scratch.scores, key, top + row), loaded)
                for row in range(rows):
                    decay, gain = (k.load(x, top + row) for x in (scratch.factors, scratch.gains))
                    for (at, lanes), own in zip(vectors, totals[row], strict=True):
                        old = k.load(scratch.weighted, top + row, at, lanes=lanes)
                        k.store(merged(k, old, decay, own, gain), scratch.weighted, top + row, at)
