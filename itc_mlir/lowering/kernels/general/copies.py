"""Moving data, for when a view cannot give a kernel the arrangement that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from itc_mlir.dialects.types import Shape
from itc_mlir.lowering.kernels.builder import KernelBuilder, View
from itc_mlir.lowering.kernels.general.loop_nest import LoopNest, Point, run_nest
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.scalar import Element


@dataclass(frozen=True)
class _Copy:
    def __call__(
        self, k: KernelBuilder, at: Point, read: list[Element], current: list[Element]
    ) -> list[Element]:
        return read


def copy(planner: KernelPlanner, source: View, destination: View) -> View:
    run_nest(planner, "copy", LoopNest([source], [destination], _Copy()))
    return destination


def in_layout(planner: KernelPlanner, view: View, layout: Shape | None = None) -> View:
    """The view's elements, dense in `layout` (row-major by default). Readers share one copy."""
    layout = layout or tuple(range(len(view.shape)))
    if view.permuted(layout).is_dense():
        return view
    if view.is_constant:
        source = view.permuted(layout)
        moved = View.deferred(source.shape, view.dtype, view.buffer.name, source.read)
        return moved.permuted([layout.index(axis) for axis in range(len(layout))])
    made, key = (
        planner.copies[view.buffer],
        (view.offset, view.shape, view.strides, view.dtype, layout),
    )
    if key not in made:
        made[key] = copy(planner, view, View.allocate(view.shape, view.dtype, layout))
    return made[key]


def reshaped(planner: KernelPlanner, view: View, shape: Sequence[int]) -> View:
    return view.reshaped(shape) or in_layout(planner, view).in_shape(*shape)


def reshaped_in_any_layout(planner: KernelPlanner, view: View, shape: Shape) -> View:
    """Where it takes a copy, keep the contiguous axis innermost, so that whole vectors move."""
    if (same := view.reshaped(shape)) is not None:
        return same
    contiguous = [axis for axis, n in enumerate(view.shape) if n != 1 and view.strides[axis] == 1]
    for innermost in range(len(shape) - 1) if contiguous and not view.is_constant else ():
        layout = (*(axis for axis in range(len(shape)) if axis != innermost), innermost)
        result = View.allocate(shape, view.dtype, layout)
        split = result.reshaped(view.shape)
        if split is not None and shape[innermost] != 1 and split.strides[contiguous[-1]] == 1:
            copy(planner, view, split)
            return result
    return reshaped(planner, view, shape)


def with_dense_rows(planner: KernelPlanner, view: View) -> View:
    """The view, or a copy whose last axis is contiguous."""
    return view if view.is_dense(len(view.shape) - 1) else in_layout(planner, view)
