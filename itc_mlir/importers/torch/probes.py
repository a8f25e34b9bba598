"""The example call at other sizes, on which a model whose axes vary is checked."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from itc_mlir.importers.torch.private import pytree
from itc_mlir.support.sizes import Axes, Sizes, substitute

Call = tuple[tuple[Any, ...], dict[str, Any]]
_SMALL = 37
"""Large enough for a whole tile and a tail, and quick to run."""
_FURTHEST_SEARCH = 600
_LARGEST_BOUND = 1 << 24
"""A larger one comes from the range of an index, and not from a test in the model."""


def tensors_of(call: Call) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, Tensor)]


def resized(call: Call, shapes: Sequence[Sequence[int]]) -> Call:
    """Cut or repeated, so that indices and masks stay valid. Repeated floats are scaled."""
    remaining = iter(shapes)

    def resize(tensor: Tensor) -> Tensor:
        for axis, extent in enumerate(next(remaining)):
            if extent != (size := tensor.shape[axis]):
                tensor = tensor.index_select(axis, torch.arange(extent) % size)
                if extent > size and tensor.is_floating_point():
                    tensor.narrow(axis, size, extent - size).mul_(0.75)
        return tensor

    return pytree.tree_map_only(Tensor, resize, call)


def at_sizes(call: Call, shapes: Sequence[Sequence[int]], sizes: Sizes) -> Call:
    return resized(call, [[substitute(dim, sizes) for dim in shape] for shape in shapes])


def verification_calls(axes: Axes, shapes: Sequence[Sequence[int]], call: Call) -> list[Call]:
    other = other_sizes(axes)
    chosen = [
        other,
        *(smallest(axes, other, names) for names in ([*other][:1], [*other][1:], [*other])),
    ]
    distinct = [s for n, s in enumerate(chosen) if s not in (axes.example, *chosen[:n])]
    return [at_sizes(call, shapes, sizes) for sizes in distinct]


def boundary_sizes(axes: Axes) -> list[dict[str, int]]:
    """Each symbol at each end of a range that the model has set, with the others at their least."""
    least = smallest(axes, axes.example, axes.example)
    ends = [least] * any(size > 2 for size in least.values())
    for name in axes.example:
        if (high := axes.range_of(name)[1]) < _LARGEST_BOUND:
            downwards = range(int(high), max(int(high) - _FURTHEST_SEARCH, 0), -1)
            ends += islice(_moves(axes, least, name, downwards), 1)
    return [sizes for sizes in ends if sizes != axes.example]


def other_sizes(axes: Axes) -> dict[str, int]:
    """For each symbol, if the conditions allow one, a small size that is not the example's."""
    sizes, distinct = dict(axes.example), list(dict.fromkeys(axes.example.values()))
    for name, size in axes.example.items():
        if sizes[name] == size:
            wanted = min(size + 2, _SMALL) + 2 * distinct.index(size)
            nearby = sorted(range(2, _FURTHEST_SEARCH), key=lambda other: abs(other - wanted))
            candidates = [
                other for other in (*nearby, size + 1, size - 1) if other not in (0, size)
            ]
            sizes = next(_moves(axes, sizes, name, candidates), sizes)
    return sizes


def smallest(axes: Axes, sizes: Mapping[str, int], names: Iterable[str]) -> dict[str, int]:
    """The sizes, with these symbols as small as they may be."""
    sizes = dict(sizes)
    for name in names:
        low = axes.range_of(name)[0]
        candidates = range(low, min(sizes[name], low + _FURTHEST_SEARCH))
        sizes = next(_moves(axes, sizes, name, candidates), sizes)
    return sizes


def _moves(
    axes: Axes, sizes: dict[str, int], name: str, candidates: Sequence[int]
) -> Iterator[dict[str, int]]:
    """A symbol may be able to move only together with those that have its size."""
    alike = [other for other in sizes if sizes[other] == sizes[name]]
    for candidate in candidates:
        for group in ([name], alike):
            if axes.broken_by(moved := sizes | dict.fromkeys(group, candidate)) is None:
                yield moved
