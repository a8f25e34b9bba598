"""Sequences of a known length, which are only names for their tensors, and optional tensors."""

from itertools import accumulate
from typing import Any

from itc_mlir.dialects.itc.base import with_extent
from itc_mlir.dialects.types import I64
from itc_mlir.importers.graph.indexing import checked
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.onnx.converters.movement import concatenate
from itc_mlir.importers.onnx.registry import Node, Tensors, converts
from itc_mlir.importers.onnx.shapes import axis_within, extents, ints, sizes_in, with_shape

_LONGEST = 4096


@converts("SequenceConstruct SequenceEmpty")
def construct(node: Node, *tensors: Value, _dtype: int = 0) -> Tensors:
    return Tensors(tensors)


@converts("SequenceLength")
def length(node: Node, tensors: Tensors) -> Value:
    return node.builder.constant(len(tensors), I64)


def _place(position: Value | None, count: int, last: int) -> int:
    (at,) = ints(position, "position") if position else [last]
    refuse_if(not -count <= at <= last, f"position {at} is outside a sequence of {count}")
    return at + count if at < 0 else at


@converts("SequenceAt")
def at(node: Node, tensors: Tensors, position: Value) -> Value:
    if sizes_in(position) is None:
        stacked = concat_from(node, tensors, axis=0, new_axis=1)
        return stacked.gather(checked(position.reshape(()), len(tensors), wrap=True), 0)
    return tensors[_place(position, len(tensors), len(tensors) - 1)]


@converts("SequenceInsert")
def insert(node: Node, tensors: Tensors, x: Value, position: Value | None = None) -> Tensors:
    place = _place(position, len(tensors), len(tensors))
    return Tensors((*tensors[:place], x, *tensors[place:]))


@converts("SequenceErase")
def erase(node: Node, tensors: Tensors, position: Value | None = None) -> Tensors:
    place = _place(position, len(tensors), len(tensors) - 1)
    return Tensors(tensors[:place] + tensors[place + 1 :])


@converts("SplitToSequence")
def split(node: Node, x: Value, sizes: Value | None = None, *, axis: int, keepdims: int) -> Tensors:
    extent = x.shape[axis := axis_within(x.rank, axis)]
    if sizes and sizes.rank:
        lengths = extents(sizes, extent)
        x = with_shape(x, with_extent(x.shape, axis, sum(lengths)))
    else:
        starts = range(0, extent, each := ints(sizes or 1, "sizes")[0])
        refuse_if(len(starts) > _LONGEST, f"it gives over {_LONGEST} tensors")
        lengths = [min(each, extent - start) for start in starts]
    parts = (
        x.narrow(axis, at, n) for at, n in zip(accumulate([0, *lengths]), lengths, strict=False)
    )
    without = x.shape[:axis] + x.shape[axis + 1 :]
    return Tensors(part if sizes or keepdims else part.reshape(without) for part in parts)


@converts("ConcatFromSequence")
def concat_from(node: Node, tensors: Tensors, *, axis: int, new_axis: int) -> Value:
    parts = [*tensors]
    if new_axis:
        axis = axis_within(parts[0].rank + 1, axis)
        parts = [x.reshape([*x.shape[:axis], 1, *x.shape[axis:]]) for x in parts]
    return concatenate(node, *parts, axis=axis)


@converts("Optional OptionalGetElement")
def optional(node: Node, held: Any = None, *, _type: Any = None) -> list[Any]:
    refuse_if(held is None and node.op != "Optional", "its input is empty")
    return [held]


@converts("OptionalHasElement")
def has_element(node: Node, held: Any = None) -> Value:
    return node.builder.constant(held is not None)
