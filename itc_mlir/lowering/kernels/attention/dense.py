"""How the attention kernel reads keys that are not paged, and skips those that a mask hides."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import NamedTuple

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I32, Shape
from itc_mlir.lowering.kernels.attention.keys import KEY_BLOCK, TALLEST_TILE, KeyBlock
from itc_mlir.lowering.kernels.attention.masks import Mask, packed_mask, seen_span
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.general.copies import with_dense_rows
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.tiles import vector_widths
from itc_mlir.lowering.linalg.packed import checked_sequence
from itc_mlir.lowering.scalar import Element


@dataclass(frozen=True)
class Operands:
    op: itc.AttentionOp | itc.PackedAttentionOp
    query: View
    key: View
    value: View
    mask: Mask | None
    scores: Shape
    """`[batch, heads, queries, keys]`, with any padding."""
    ends: View | None

    @staticmethod
    def of(planner: KernelPlanner, op: itc.AttentionOp | itc.PackedAttentionOp) -> "Operands":
        query, key, value = (with_dense_rows(planner, planner.view(x)) for x in op.operands[:3])
        scores, ends = (*query.shape[:3], key.shape[2]), None
        if isinstance(op, itc.PackedAttentionOp):
            scores, ends = op.padded_scores, planner.view(op.ends)
        mask = op.mask and packed_mask(planner, planner.view(op.mask).broadcast_to(scores))
        return Operands(op, query, key, value, mask, scores, ends)

    def sequence(self, k: KernelBuilder, n: Position) -> "Sequence":
        if not isinstance(self.op, itc.PackedAttentionOp) or self.ends is None:
            return Sequence(n, 0, *self.scores[2:])
        ends = (k.load(self.ends, at) for at in (n - k.least(n, 1), n))
        start, length = map(k.position, checked_sequence(k, self.op, k.number(n), *ends))
        return Sequence(0, start, length, length)


class Sequence(NamedTuple):
    """Where one lies in the operands."""

    sample: Position
    start: Position
    queries: Position
    keys: Position


class StagedHead:
    """One head's keys and values, copied side by side for all the queries of a task.

    As projected, they lie a whole token apart, and would crowd into a few sets of the cache.
    """

    def __init__(
        self, k: KernelBuilder, given: Operands, sequence: Sequence, key_head: Position
    ) -> None:
        self.k, self.is_causal, self.length = k, given.op.causal is not None, sequence.keys
        self.mask, lanes = given.mask and given.mask.of_head(*k.task[:2]), k.target.lanes
        self.is_packed = given.ends is not None
        sources = given.key[sequence.sample, key_head], given.value[sequence.sample, key_head]
        self.keys, self.values = staged = [
            k.scratch([given.scores[3] + TALLEST_TILE, round_up(x.shape[1], lanes)], F32)
            for x in sources
        ]
        zeros = k.variable(k.splat(0, F32, lanes))
        for key in k.loop(self.length + TALLEST_TILE):
            parts, real = list[Element](), k.settled(sequence.start + k.least(key, self.length - 1))
            for source, copy in zip(sources, staged, strict=True):
                for at, count in vector_widths(source.shape[1], lanes):
                    parts.append(k.padded(k.load(source, real, at, lanes=count), lanes))
                    k.store(parts[-1], copy, key, at, lanes=lanes)
            if self.mask:
                zeros.value = k.fma(_total(parts), 0, zeros.value)
        if self.mask:
            self.is_finite = k.across_lanes(k.compare("eq", zeros.value, 0), Element.__and__)
        self.keys = self.keys.narrowed(1, 0, given.key.shape[3])

    def blocks(self, start: Position, count: int) -> Iterator[KeyBlock]:
        """The keys that any of `count` queries sees."""
        k, lanes = self.k, self.k.target.lanes
        first, stop, vector = 0, self.length, k.settled(start // lanes)
        if self.mask:
            # As in PyTorch, a NaN or an infinity spoils the result even from behind the mask.
            ends = zip(
                seen_span(k, self.mask, vector, ceil_div(count, lanes)), (0, stop), strict=True
            )
            first, stop = (k.position(k.select(self.is_finite, x, k.number(n))) for x, n in ends)
        stop = k.least(stop, self.length) if self.is_packed else stop
        stop = k.least(stop, start + count) if self.is_causal else stop

        def masked(top: Position, score: Element, key: Position, at: int) -> Element:
            if self.mask:
                # The mask may not hide the keys past a packed sequence, which repeat its last.
                column = k.least(top + key, self.length - 1) if self.is_packed else top + key
                score += self.mask.term(k, vector + at // lanes, column)
            if not self.is_causal:
                return score
            lead = k.number(top + key - start - at).to(I32)
            return k.select(k.lane_numbers(lanes).to(I32) >= lead, score, -inf)

        for top in k.loop(first, stop, KEY_BLOCK, usually=2):
            keys, values = (x.narrowed(0, top, KEY_BLOCK) for x in (self.keys, self.values))
            yield KeyBlock(keys, values, k.least(KEY_BLOCK, stop - top), partial(masked, top))


def _total(parts: list[Element]) -> Element:
    """Summed as a tree, so that no add waits long for another."""
    half = len(parts) // 2
    return _total(parts[:half]) + _total(parts[half:]) if half else parts[0]
