"""Orders, merges, vectorizes and divides a nest of parallel and reduction loops."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from itc_mlir.dialects.types import Shape
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, View
from itc_mlir.lowering.kernels.builder.index import ceil_div, unravel
from itc_mlir.lowering.kernels.general.reduction import Combiner, reduce_across_lanes
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.sizes import least, magnitude
from itc_mlir.support.targets import Target

_BLOCK = 1024
"""The most elements of the vector loop in one unit of work."""
_TASKS_PER_THREAD = 2
_TILE_ROWS, _TILE_COLUMNS = 32, 64
"""Of a tile that is transposed. Each side takes whole cache lines."""


@dataclass(frozen=True)
class Point:
    """Where the body runs: the position in each loop, and `lanes` of them along `vector_loop`."""

    positions: dict[int, Position]
    vector_loop: int
    lanes: int


Body = Callable[[KernelBuilder, Point, list[Element], list[Element]], list[Element]]
"""Gives the outputs' next values from the inputs' elements and the outputs' values so far."""


@dataclass(frozen=True)
class LoopNest:
    """Every view has one axis for each loop."""

    inputs: Sequence[View]
    outputs: Sequence[View]
    body: Body
    initial: Sequence[View] = ()
    """What the outputs start from, if the body reads them."""
    reductions: frozenset[int] = frozenset()
    observed: frozenset[int] = frozenset()
    """The loops whose position the body reads, and which must therefore not merge."""
    combiner: Combiner | None = None
    """Set where the reduction may be done in any order."""
    cost: int = 1
    """The ops in the body."""

    @property
    def views(self) -> list[View]:
        return [*self.outputs, *self.inputs, *self.initial]


@dataclass(frozen=True)
class _Schedule:
    """The nest with its loops merged and put in order: parallel, reducing, then the vector loop."""

    nest: LoopNest
    loops: tuple[int, ...]
    """The original loop behind each axis."""
    parallel: tuple[int, ...]
    reducing: tuple[int, ...]
    width: int
    across_lanes: bool
    """Whether the vector loop is a reduction."""

    def apply(
        self, k: KernelBuilder, index: Sequence[Position], lanes: int, current: list[Element]
    ) -> list[Element]:
        point = Point(dict(zip(self.loops, index, strict=True)), self.loops[-1], lanes)
        elements = [k.load(view, *index, lanes=lanes) for view in self.nest.inputs]
        return [k.broadcast(x, lanes) for x in self.nest.body(k, point, elements, current)]


def run_nest(planner: KernelPlanner, kind: str, nest: LoopNest) -> None:
    shape = nest.outputs[0].shape
    if 0 in shape:
        return
    schedule = _schedule(nest)
    if (axis := _transposed_axis(planner, schedule)) is None:
        blocks = ceil_div(schedule.width, _block_size(planner, schedule))
        grid = (*schedule.parallel, 1 if schedule.across_lanes else blocks)
    else:
        outer = (
            ceil_div(n, _TILE_ROWS) if a == axis else n for a, n in enumerate(schedule.parallel)
        )
        grid = (*outer, ceil_div(schedule.width, _TILE_COLUMNS))
    units = prod(grid)
    work = prod(shape) * (nest.cost + len(nest.views)) // planner.target.lanes
    threads = planner.threads_for(work)
    # One thread gets one task.
    tasks = least(
        units, least(threads * _TASKS_PER_THREAD, 1 + (threads - 1) * 2 * _TASKS_PER_THREAD)
    )
    if axis is None:
        planner.launch(kind, (tasks,), _run, schedule, tasks, grid, serves_empty=True)
    else:
        planner.launch(
            kind, (tasks,), _run_in_tiles, axis, schedule, tasks, grid, serves_empty=True
        )


def _run(k: KernelBuilder, schedule: _Schedule, tasks: int, grid: Shape) -> None:
    share, blocks = k.share(k.task[0], tasks, prod(grid)), grid[-1]
    for unit in k.loop(share.start, share.stop):
        *outer, block = unravel(unit, grid)
        if schedule.across_lanes:
            _reduce_to_scalar(k, schedule, outer)
            continue
        lanes = _vector_lanes(k.target, schedule)
        for start, count in k.tiles(
            schedule.width, lanes, k.share(block, blocks, schedule.width, lanes)
        ):
            _compute_vector(k, schedule, outer, start, count)


def _transposed_axis(planner: KernelPlanner, schedule: _Schedule) -> int | None:
    """An axis along which an input is contiguous, where the vector loop would have to gather it."""
    *extents, width = planner.axes.typical_shape((*schedule.parallel, schedule.width))
    if schedule.reducing or schedule.across_lanes or width < planner.target.lanes:
        return None
    long = [axis for axis, extent in enumerate(extents) if extent >= planner.target.lanes]
    return next((a for a in long if any(_lies_across(x, a) for x in schedule.nest.inputs)), None)


def _lies_across(view: View, axis: int) -> bool:
    return view.strides[axis] == 1 and view.strides[-1] not in (0, 1) and view.dtype.itemsize == 4


def _run_in_tiles(
    k: KernelBuilder, axis: int, schedule: _Schedule, tasks: int, grid: Shape
) -> None:
    """The inputs that lie across the vector loop are first transposed into scratch memory."""
    share, nest = k.share(k.task[0], tasks, prod(grid)), schedule.nest
    for unit in k.loop(share.start, share.stop):
        *outer, block = unravel(unit, grid)
        top = outer[axis] = outer[axis] * _TILE_ROWS
        rows = k.least(_TILE_ROWS, schedule.parallel[axis] - top)
        span = Span(block * _TILE_COLUMNS, k.least((block + 1) * _TILE_COLUMNS, schedule.width))
        inputs = [
            _transposed(k, view, outer, axis, rows, span) if _lies_across(view, axis) else view
            for view in nest.inputs
        ]
        tiled = replace(schedule, nest=replace(nest, inputs=inputs))
        for row in k.loop(top, top + rows):
            for start, count in k.tiles(schedule.width, _vector_lanes(k.target, schedule), span):
                _compute_vector(k, tiled, [*outer[:axis], row, *outer[axis + 1 :]], start, count)


def _transposed(
    k: KernelBuilder, view: View, corner: list[Position], axis: int, rows: Position, columns: Span
) -> View:
    """A view that stands for this one within a tile."""
    tile = k.scratch([_TILE_ROWS, _TILE_COLUMNS], view.dtype)
    shape, strides = (view.shape[-1], rows), (view.strides[-1], 1)
    matrix = replace(view[tuple(corner)], shape=shape, strides=strides)
    for at in k.loop(columns.start, columns.stop, k.target.lanes):
        for row, vector in k.columns(matrix, at):
            k.store(vector, tile, row, at - columns.start)
    steps = (*(_TILE_COLUMNS * (n == axis) for n in range(len(corner))), 1)
    origin = 0 - corner[axis] * _TILE_COLUMNS - columns.start
    return replace(tile, shape=view.shape, strides=steps, offset=origin)


def _block_size(planner: KernelPlanner, schedule: _Schedule) -> int:
    reduced = max(1, planner.axes.typical(prod(schedule.reducing)))
    return max(_vector_lanes(planner.target, schedule), _BLOCK // reduced)


def _vector_lanes(target: Target, schedule: _Schedule) -> int:
    """Several registers at once hide a reduction's latency, and fill a register with bytes."""
    narrow = schedule.nest.outputs[0].dtype.itemsize == 1
    wide = 4 * target.lanes
    return wide if (schedule.reducing or narrow) and schedule.width % wide == 0 else target.lanes


def _compute_vector(
    k: KernelBuilder, schedule: _Schedule, outer: list[Position], start: Position, lanes: int
) -> None:
    place = (*outer, *[0] * len(schedule.reducing), start)
    initial = (k.load(view, *place, lanes=lanes) for view in schedule.nest.initial)
    totals = [k.variable(k.broadcast(value, lanes)) for value in initial]
    results: list[Element] = []
    for taps in _nested(k, schedule.reducing):
        results = schedule.apply(
            k, (*outer, *taps, start), lanes, [total.value for total in totals]
        )
        for total, result in zip(totals, results, strict=False):
            total.value = result
    for view, value in zip(
        schedule.nest.outputs, [t.value for t in totals] or results, strict=True
    ):
        k.store(value, view, *place)


def _reduce_to_scalar(k: KernelBuilder, schedule: _Schedule, outer: list[Position]) -> None:
    (output,), (initial,), combiner = (
        schedule.nest.outputs,
        schedule.nest.initial,
        schedule.nest.combiner,
    )
    assert combiner is not None

    def step(total: Element, index: Sequence[Position], lanes: int) -> Element:
        return schedule.apply(k, (*outer, *index), lanes, [total])[0]

    place = (*outer, *[0] * (len(schedule.reducing) + 1))
    total = reduce_across_lanes(
        k, combiner, schedule.width, step, lambda: _nested(k, schedule.reducing)
    )
    k.store(combiner.combine(k.load(initial, *place), total), output, *place)


def _nested(k: KernelBuilder, extents: Sequence[int]) -> Iterator[tuple[Position, ...]]:
    if not extents:
        yield ()
        return
    for position in k.loop(extents[0]):
        yield from ((position, *inner) for inner in _nested(k, extents[1:]))


def _schedule(nest: LoopNest) -> _Schedule:
    output = nest.outputs[0]
    largest = max(nest.inputs, key=lambda view: magnitude(view.unbroadcast().size), default=output)
    parallel = _merged(nest, [loop for loop in output.layout if loop not in nest.reductions])
    order = largest.layout if nest.combiner else range(len(output.shape))
    reducing = _merged(nest, [loop for loop in order if loop in nest.reductions])
    across_lanes = bool(nest.combiner and reducing) and (
        not parallel or largest.strides[reducing[-1][-1]] == 1 != largest.strides[parallel[-1][-1]]
    )
    vector = (reducing if across_lanes else parallel or [[]]).pop()
    groups = [*parallel, *reducing, vector]
    extents = tuple(prod(output.shape[loop] for loop in group) for group in groups)

    def regrouped(views: Sequence[View]) -> list[View]:
        return [
            replace(
                view, shape=extents, strides=tuple(view.strides[g[-1]] if g else 0 for g in groups)
            )
            for view in views
        ]

    return _Schedule(
        replace(
            nest,
            inputs=regrouped(nest.inputs),
            outputs=regrouped(nest.outputs),
            initial=regrouped(nest.initial),
        ),
        loops=tuple(group[-1] if group else -1 for group in groups),
        parallel=extents[: len(parallel)],
        reducing=extents[len(parallel) : -1],
        width=extents[-1],
        across_lanes=across_lanes,
    )


def _merged(nest: LoopNest, loops: Sequence[int]) -> list[list[int]]:
    """Group neighbouring loops that every view steps through evenly. Drop those of one round."""
    shape, groups = nest.outputs[0].shape, list[list[int]]()
    for loop in (loop for loop in loops if shape[loop] != 1):
        outer = groups[-1][-1] if groups else None
        if (
            outer is not None
            and nest.observed.isdisjoint((outer, loop))
            and all(view.strides[outer] == view.strides[loop] * shape[loop] for view in nest.views)
        ):
            groups[-1].append(loop)
        else:
            groups.append([loop])
    return groups
