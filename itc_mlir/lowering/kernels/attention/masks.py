"""Rearranges a mask in the order that attention reads it, and finds the keys that it hides.

This runs once for all the heads and layers that share the mask.
"""

from dataclasses import dataclass
from math import inf

from itc_mlir.dialects.types import BOOL, F32, I32, I64
from itc_mlir.lowering.kernels.attention.keys import TALLEST_TILE
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.scalar import Element


@dataclass(frozen=True)
class Mask:
    """Both views start with the axes `[batch, head, vector of queries]`."""

    terms: View
    """`[key, lane]`, with some hidden keys past the last."""
    spans: View
    """The first key that any of the queries sees, and the one after the last."""

    def of_head(self, n: Position, head: Position) -> "Mask":
        return Mask(self.terms[n, head], self.spans[n, head])

    def term(self, k: KernelBuilder, vector: Position, key: Position) -> Element:
        return _additive(k, k.load(self.terms, vector, key, 0, lanes=k.target.lanes))


def packed_mask(planner: KernelPlanner, mask: View) -> Mask:
    """`mask` is broadcast to `[batch, head, query, key]`."""
    lanes, keys, made = planner.target.lanes, mask.shape[3], planner.copies[mask.buffer]
    distinct = mask.unbroadcast()
    distinct = distinct.broadcast_to((*distinct.shape[:3], keys))
    names = [(part, mask.offset, distinct.shape, distinct.strides) for part in ("terms", "spans")]
    if names[0] not in made:
        grid = (*distinct.shape[:2], ceil_div(distinct.shape[2], lanes))
        made[names[0]] = View.allocate((*grid, keys + TALLEST_TILE, lanes), mask.dtype)
        made[names[1]] = View.allocate((*grid, 2), I32)
        planner.launch("attention_mask", grid, _pack, distinct, Mask(*(made[x] for x in names)))
    outer = (*mask.shape[:2], ceil_div(mask.shape[2], lanes))
    return Mask(*(x.broadcast_to((*outer, *x.shape[3:])) for x in map(made.__getitem__, names)))


def _pack(k: KernelBuilder, mask: View, packed: Mask) -> None:
    (n, head, vector), keys, lanes = k.task, mask.shape[3], k.target.lanes
    terms, span = packed.terms[k.task], packed.spans[k.task]
    first, stop = (k.variable(k.broadcast(k.number(end).to(I32), lanes)) for end in (keys, 0))
    for key, column in k.columns(mask[n, head], vector * lanes):
        k.store(column, terms, key, 0)
        is_hidden, number = k.compare("eq", _additive(k, column), -inf), k.number(key).to(I32)
        first.value = k.select(is_hidden, first.value, k.minimum(first.value, number))
        stop.value = k.select(is_hidden, stop.value, number + 1)
    hidden = k.constant(False if mask.dtype == BOOL else -inf, mask.dtype)
    for key in k.loop(keys, keys + TALLEST_TILE):
        k.store(hidden, terms, key, 0, lanes=lanes)
    k.store(k.across_lanes(first.value, k.minimum), span, 0)
    k.store(k.across_lanes(stop.value, k.maximum), span, 1)


def seen_span(k: KernelBuilder, mask: Mask, vector: Position, count: int) -> list[Element]:
    """For `count` vectors of queries from that one on."""
    first, stop = (k.load(mask.spans, vector, end) for end in (0, 1))
    for later in range(1, count):
        first = k.minimum(first, k.load(mask.spans, vector + later, 0))
        stop = k.maximum(stop, k.load(mask.spans, vector + later, 1))
    return [first.to(I64), stop.to(I64)]


def _additive(k: KernelBuilder, mask: Element) -> Element:
    return k.select(mask, k.constant(0, F32), -inf) if mask.dtype == BOOL else mask
