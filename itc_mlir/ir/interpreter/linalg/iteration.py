"""The iteration space of a `linalg.generic`: operands as views over it, and tiles of it."""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided
from xdsl.ir import Operation
from xdsl.ir.affine import AffineMap

from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.structured.nests import linear_terms
from itc_mlir.dialects.types import I64, Array, Shape
from itc_mlir.support.errors import FormatError, UnsupportedError

Tile = tuple[slice, ...]


def over_loops(op: Operation, array: Array, map_: AffineMap, extents: Shape) -> Array:
    """A view with an axis for each loop, of extent 1 where the map does not use the loop."""
    if (rows := linear_terms(map_)) is None:
        raise UnsupportedError(f"{describe(op)}: the indexing map {map_} is not linear")
    origin = np.array([first for first, _ in rows], I64)
    steps = np.array([row for _, row in rows], I64).reshape(len(rows), len(extents)).T
    reach = steps * (np.array(extents, I64) - 1)[:, None]
    lowest, highest = origin + reach.clip(max=0).sum(0), origin + reach.clip(min=0).sum(0)
    if len(origin) != array.ndim or (lowest < 0).any() or (highest >= array.shape).any():
        raise FormatError(f"{describe(op)}: {map_} leaves an operand of shape {[*array.shape]}")
    shape = np.where(steps.any(axis=1), extents, 1).astype(I64)
    first = array[*(slice(start, None) for start in origin), ...]
    # `as_strided` does not know the dtypes of ml_dtypes.
    bits = as_strided(first.view(f"u{array.itemsize}"), shape, steps @ np.array(array.strides, I64))
    return bits.view(array.dtype)


def tiles(
    extents: Shape, footprints: Collection[frozenset[int]], limit: int, single: Sequence[int] = ()
) -> Iterator[Tile]:
    """Cut the space until no set of loops in `footprints` spans more than `limit` points.

    The `single` loops advance one step at a time.
    """
    sizes = [1 if loop in single else extent for loop, extent in enumerate(extents)]
    for loops in footprints:
        while prod(sizes[loop] for loop in loops) > limit:
            longest = max(sorted(loops), key=sizes.__getitem__)
            sizes[longest] = -(-sizes[longest] // 2)
    cuts = (
        [slice(start, min(start + size, extent)) for start in range(0, extent, size)]
        for size, extent in zip(sizes, extents, strict=True)
    )
    return product(*cuts)


def in_tile(view: Array, tile: Tile) -> Array:
    parts = zip(tile, view.shape, strict=True)
    return view[*(slice(None) if extent == 1 else part for part, extent in parts), ...]
