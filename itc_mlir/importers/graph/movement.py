"""Tiling, flipping, triangles and padding."""

from collections.abc import Sequence
from operator import mul

from itc_mlir.dialects import itc
from itc_mlir.importers.graph.values import Operand, Value
from itc_mlir.support.sizes import Dim, greatest, least


def tiled(x: Value, repeats: Sequence[Dim]) -> Value:
    shape = x.with_rank(len(repeats)).shape
    if set(repeats) <= {1}:
        return x.reshape(shape)
    spaced = x.reshape(n for extent in shape for n in (1, extent))
    spread = spaced.broadcast(n for pair in zip(repeats, shape, strict=True) for n in pair)
    return spread.reshape(map(mul, repeats, shape))


def flipped(x: Value, dims: Sequence[int]) -> Value:
    for dim in () if x.size in (0, 1) else dims:
        x = x.gather(x.shape[dim] - 1 - x.builder.arange(x.shape[dim]), dim)
    return x


def triangular(x: Value, diagonal: Operand, upper: bool) -> Value:
    offset = x.positions(-1) - x.positions(-2)
    return x.where(offset >= diagonal if upper else offset <= diagonal, 0)


def padded(x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Operand) -> Value:
    """A negative width crops."""
    assume = x.builder.symbols.assume
    grown = [tuple(width if assume(width) else 0 for width in side) for side in (before, after)]
    if any(grown[0] + grown[1]):
        x = x.apply(itc.PadOp, x.like(fill), *grown)
    for axis, (start, added) in enumerate(zip(before, grown[0], strict=True)):
        x = x.narrow(
            axis, added - start, x.shape[axis] + start - added + after[axis] - grown[1][axis]
        )
    return x


def extended(x: Value, axis: int, before: Dim, after: Dim, mode: str) -> Value:
    """Padded along one axis by its own elements: `replicate`, `reflect` or `circular`."""
    return x.gather(_padded_indices(x, x.shape[axis], before, after, mode), axis)


def _padded_indices(x: Value, extent: Dim, before: Dim, after: Dim, mode: str) -> Value:
    at = x.builder.arange(before + extent + after) - before
    if mode == "replicate":
        return at.maximum(0).minimum(extent - 1)
    if mode == "reflect":
        symbols = x.builder.symbols
        holds = (
            symbols.data.proves if symbols.needs_proof(extent, before, after) else symbols.assume
        )
        is_short = all(holds(extent - 1 - n) for n in (before, after))
        distance = abs(at) if is_short else abs(at).fmod(greatest(2 * extent - 2, 1))
        return extent - 1 - abs(extent - 1 - distance)
    # A negative width crops before a circular pad, but after the others.
    first, kept = greatest(-before, 0), extent + least(before, 0) + least(after, 0)
    return (at + (kept * greatest(before, 1) - first)).fmod(kept) + first
