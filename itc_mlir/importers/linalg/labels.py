"""Tensors whose axes are labelled by the loops that run along them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from xdsl.ir.affine import AffineMap

from itc_mlir.dialects.structured.nests import linear_terms
from itc_mlir.dialects.types import Shape
from itc_mlir.importers.graph.values import Value
from itc_mlir.transforms.driver import Declined


class Slide(NamedTuple):
    """The subscript `position * stride + tap * dilation` of a sliding window."""

    position: int
    stride: int
    tap: int
    dilation: int


Label = int | Slide | None
"""A loop, a window, or None for an axis of extent 1 that no loop runs along."""


@dataclass(frozen=True)
class Loops:
    extents: Shape
    reduced: tuple[int, ...]

    def labelled(self, value: Value, map_: AffineMap) -> "Labelled":
        """The part of `value` that the map reads."""
        if (rows := linear_terms(map_)) is None:
            raise Declined(f"the indexing map {map_} is not linear")
        labels = list[Label]()
        for axis, (offset, steps) in enumerate(rows):
            used = sorted(
                (n for n, step in enumerate(steps) if step), key=self.reduced.__contains__
            )
            if min(steps, default=0) < 0:
                raise Declined(f"the indexing map {map_} runs backward")
            if len(used) < 2:
                labels.append(used[0] if used else None)
                count, step = (self.extents[used[0]], steps[used[0]]) if used else (1, 1)
                value = value.narrow(axis, offset, count, step)
                continue
            if [loop in self.reduced for loop in used] != [False, True]:
                raise Declined(f"the indexing map {map_} adds loops, and is no sliding window")
            labels.append(slide := Slide(used[0], steps[used[0]], used[1], steps[used[1]]))
            span = (self.extents[slide.tap] - 1) * slide.dilation + 1
            # A slice of what is padded would keep the padding out of the convolution.
            if offset or (value.shape[axis] - span) // slide.stride + 1 != self.extents[used[0]]:
                value = value.narrow(
                    axis, offset, (self.extents[used[0]] - 1) * slide.stride + span
                )
        if len(loops_in(labels)) != len({*loops_in(labels)}):
            raise Declined(f"the indexing map {map_} reads a diagonal")
        return Labelled(value, tuple(labels))

    def long(self, labels: Iterable[Label]) -> set[Label]:
        """Those of the labels that stand for more than one point."""
        return {x for x in labels if any(self.extents[loop] != 1 for loop in loops_in([x]))}


@dataclass(frozen=True)
class Labelled:
    value: Value
    labels: tuple[Label, ...]

    def merged(self, *groups: Sequence[Label]) -> Value:
        """One axis for each group. Labels that the tensor lacks count as having extent 1."""
        shape, order = self.value.shape, [x for group in groups for x in group if x is not None]
        extents = {x: extent for x, extent in zip(self.labels, shape, strict=True) if extent != 1}
        if not extents.keys() <= {*order}:
            raise Declined("its loops form no product, convolution, pool or plain reduction")
        # An axis of extent 1 without a place of its own stays beside its neighbour.
        places = list[int]()
        for label in self.labels:
            places.append(
                order.index(label) if label is not None and label in order else [-1, *places][-1]
            )
        permutation = sorted(range(len(shape)), key=places.__getitem__)
        moved = [axis for axis in permutation if shape[axis] != 1]
        value = self.value if moved == sorted(moved) else self.value.transpose(permutation)
        return value.reshape(prod(extents.get(x, 1) for x in group) for group in groups)

    def arranged(self, labels: Sequence[Label]) -> Value:
        return self.merged(*apart(labels))

    def broadcasting_to(self, labels: Sequence[Label]) -> Value:
        """As `arranged`, but without the leading axes that broadcasting adds anyway."""
        while len(labels) > len(self.labels) and (
            labels[0] is None or labels[0] not in self.labels
        ):
            labels = labels[1:]
        return self.arranged(labels)


def apart(labels: Iterable[Label]) -> list[list[Label]]:
    return [[label] for label in labels]


def loops_in(labels: Iterable[Label]) -> list[int]:
    parts = ((x.position, x.tap) if isinstance(x, Slide) else (x,) for x in labels)
    return [loop for part in parts for loop in part if loop is not None]
