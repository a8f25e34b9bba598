"""How the kernels of `itc.paged_attention` find their keys through its table."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import inf

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I32, I64, shape_of
from itc_mlir.lowering.kernels.attention.keys import KEY_BLOCK, KeyBlock
from itc_mlir.lowering.kernels.builder import KernelBuilder, View
from itc_mlir.lowering.kernels.builder.index import Position, round_up
from itc_mlir.lowering.kernels.general.copies import with_dense_rows
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.linalg.cache import checked_span
from itc_mlir.lowering.scalar import Element, checked_index
from itc_mlir.support.sizes import is_fixed


def is_paged(producer: Operation) -> bool:
    if not isinstance(producer, itc.PagedAttentionOp):
        return False
    shapes = map(shape_of, (producer.query, producer.value))
    return all(is_fixed(heads, features) for _, heads, _, features in shapes)


@dataclass(frozen=True)
class Pages:
    """The views leave out the batch axis."""

    op: itc.PagedAttentionOp
    query: View
    key: View
    value: View
    table: View
    spans: View
    bias: View | None

    @staticmethod
    def of(planner: KernelPlanner, op: Operation) -> "Pages":
        assert isinstance(op, itc.PagedAttentionOp)
        query, key, value = (with_dense_rows(planner, planner.view(x))[0] for x in op.operands[:3])
        table, spans = map(planner.view, (op.table, op.spans))
        return Pages(op, query, key, value, table, spans, op.bias and planner.view(op.bias))

    def span(self, k: KernelBuilder, token: Position) -> tuple[Element, Element, Element]:
        return checked_span(k, self.op, *(k.load(self.spans, token, n) for n in range(3)))

    def slot(self, k: KernelBuilder, sequence: Position, column: Position) -> Element:
        return checked_index(k, self.op, k.load(self.table, sequence, column), self.key.shape[1])


def paged_blocks(
    k: KernelBuilder, pages: Pages, head: Position, key_head: Position, start: Position, count: int
) -> Iterator[KeyBlock]:
    """The keys that any of `count` queries sees, gathered and widened a block at a time."""
    lanes, last = k.target.lanes, pages.query.shape[1] - 1
    firsts, stops = (k.scratch([round_up(count, lanes)], I32) for _ in range(2))
    low, high = k.variable(k.number(pages.table.shape[1])), k.variable(k.constant(0, I64))
    for query in k.loop(round_up(count, lanes)):
        _, first, stop = pages.span(k, k.least(start + query, last))
        k.store(first.to(I32), firsts, query)
        k.store(stop.to(I32), stops, query)
        low.value, high.value = k.minimum(low.value, first), k.maximum(high.value, stop)
    keys, values = (k.scratch([KEY_BLOCK, x.shape[2]], F32) for x in (pages.key, pages.value))
    biases = pages.bias and k.scratch([KEY_BLOCK, round_up(count, lanes)], F32)

    def masked(first: Position, used: Position, score: Element, key: Position, at: int) -> Element:
        # A window can cut the first block short, and its last tile then reads stale keys.
        column = k.select(k.number(key) < k.number(used), k.number(first + key), -1).to(I32)
        since, until = (k.load(ends, at, lanes=lanes) for ends in (firsts, stops))
        score = score + k.load(biases, key, at, lanes=lanes) if biases else score
        return k.select((since <= column) & (until > column), score, -inf)

    end = k.position(high.value)
    # Blocks begin at the same columns whatever the queries are, so that each sums its keys alike.
    for top in k.loop(k.position(low.value) // KEY_BLOCK * KEY_BLOCK, end, KEY_BLOCK, usually=2):
        first = k.position(k.maximum(k.number(top), low.value))
        used = k.least(top + KEY_BLOCK, end) - first
        for key in k.loop(used):
            slot = k.position(pages.slot(k, 0, first + key))
            for cache, staged in ((pages.key, keys), (pages.value, values)):
                for at, width in k.tiles(staged.shape[1], 4 * lanes):
                    k.store(k.load(cache, key_head, slot, at, lanes=width).to(F32), staged, key, at)
            if pages.bias and biases:
                for query in k.loop(biases.shape[1]):
                    token = k.least(start + query, last)
                    k.store(k.load(pages.bias, head, token, first + key), biases, key, query)
        yield KeyBlock(keys, values, used, partial(masked, first, used))
