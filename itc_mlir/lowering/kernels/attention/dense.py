"""How the kernel of `itc.attention` reads its keys, and skips those that a mask hides."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import inf

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I32
from itc_mlir.lowering.kernels.attention.keys import KEY_BLOCK, TALLEST_TILE, KeyBlock
from itc_mlir.lowering.kernels.attention.masks import Mask, packed_mask, seen_span
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, round_up
from itc_mlir.lowering.kernels.general.copies import with_dense_rows
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.tiles import vector_widths
from itc_mlir.lowering.scalar import Element


@dataclass(frozen=True)
class Operands:
    op: itc.AttentionOp
    query: View
    key: View
    value: View
    mask: Mask | None

    @staticmethod
    def of(planner: KernelPlanner, op: itc.AttentionOp) -> "Operands":
        query, key, value = (with_dense_rows(planner, planner.view(x)) for x in op.operands[:3])
        scores = (*query.shape[:3], key.shape[2])
        mask = op.mask and packed_mask(planner, planner.view(op.mask).broadcast_to(scores))
        return Operands(op, query, key, value, mask)


class StagedHead:
    """One head's keys and values, copied side by side for all the queries of a task.

    As projected, they lie a whole token apart, and would crowd into a few sets of the cache.
    """

    def __init__(
        self, k: KernelBuilder, given: Operands, n: Position, head: Position, key_head: Position
    ) -> None:
        self.k, self.is_causal, self.length = k, given.op.causal is not None, given.key.shape[2]
        self.mask, lanes = given.mask and given.mask.of_head(n, head), k.target.lanes
        sources = given.key[n, key_head], given.value[n, key_head]
        self.keys, self.values = staged = [
            k.scratch([self.length + TALLEST_TILE, round_up(x.shape[1], lanes)], F32)
            for x in sources
        ]
        zeros = k.variable(k.splat(0, F32, lanes))
        for key in k.loop(self.length + TALLEST_TILE):
            parts, real = list[Element](), k.settled(k.least(key, self.length - 1))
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
        stop = k.least(stop, start + count) if self.is_causal else stop

        def masked(top: Position, score: Element, key: Position, at: int) -> Element:
            if self.mask:
                score += self.mask.term(k, vector + at // lanes, top + key)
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
