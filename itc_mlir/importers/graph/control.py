"""Builds run-time checks, sizes that depend on the data, branches and loops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects import cf, scf, tensor
from xdsl.dialects.builtin import i1
from xdsl.ir import Attribute, Block, Region, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, I64, Shape, tensor_type
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import GraphBuilder, Value
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import (
    ROOM,
    Dim,
    depends_on_data,
    describe_condition,
    greatest,
    may_be_empty,
    symbol,
)

Body = Callable[..., Sequence[Value]]


def require(condition: Value, failure: str) -> None:
    """Stop the run unless the condition, a tensor of one element, holds."""
    builder = condition.builder
    place = f" at {builder.origin}" if str(builder.origin) else ""
    builder.append(cf.AssertOp(_bit(condition), failure + place))


def require_margin(builder: GraphBuilder, margin: Dim, failure: str = "") -> None:
    """Stop the run if it is negative."""
    sizes = builder.symbols.data
    if not sizes.proves(margin):
        require(builder.value(margin, I64) >= 0, failure or describe_condition(margin))
        sizes.checked.append(margin)


def require_equal(builder: GraphBuilder, a: Dim, b: Dim) -> None:
    sizes = builder.symbols.data
    if not (sizes.proves(a - b) and sizes.proves(b - a)):
        require(builder.value(a, I64).eq(b), "two sizes that depend on the data must be equal")
        sizes.checked += a - b, b - a


def conformed(x: Value, shape: Shape) -> Value:
    """The same tensor, with its extents spelled as in `shape`. A run checks that they agree."""
    for ours, wanted in zip(x.shape, shape, strict=True):
        require_equal(x.builder, ours, wanted)
    return x if x.shape == shape else x.apply(itc.SliceOp, (0,) * x.rank, shape)


def counted(count: Value, bound: Dim | None) -> Dim:
    """A number as a size. Memory is planned for the bound, or else grows as runs need it."""
    builder, sizes = count.builder, count.builder.symbols.data
    if (known := builder.computed(count)) is not None:
        return int(known.item())
    name = f"u{len(sizes.bounds)}"
    sizes.bounds[name] = bound = symbol(name + ROOM) if bound is None else bound
    builder.append(itc.BindSizeOp(count.cast(I64).reshape(()).ssa, name, bound))
    sizes.checked.append(bound - symbol(name))
    return symbol(name)


def branch(condition: Value, if_true: Body, if_false: Body) -> list[Value]:
    """Run one of them. Where their results' shapes differ, the data decides the shape."""
    builder, bit = condition.builder, _bit(condition)
    blocks, results = list[Block](), list[Sequence[Value]]()
    for body in (if_true, if_false):
        with _inside(builder, block := Block()):
            builder.symbols.data.is_in_branch = True
            results.append(body())
        blocks.append(block)
    rooms = [tuple(map(_room(builder), a.shape, b.shape)) for a, b in zip(*results, strict=True)]
    varying = [
        (number, axis)
        for number, (a, b) in enumerate(zip(*results, strict=True))
        for axis in range(a.rank)
        if a.shape[axis] != b.shape[axis]
    ]
    types = list[Attribute]()
    for block, values in zip(blocks, results, strict=True):
        with _inside(builder, block):
            extents = [builder.value(values[number].shape[axis], I64) for number, axis in varying]
            given = [value.ssa for value in (*map(_padded, values, rooms), *extents)]
            types = [*builder.append(scf.YieldOp(*given)).operand_types]
    op = builder.append(scf.IfOp(bit, types, Region(blocks[0]), Region(blocks[1])))
    merged = [Value(builder, result) for result in op.results]
    for (number, axis), extent in zip(varying, merged[len(rooms) :], strict=True):
        merged[number] = merged[number].narrow(axis, 0, counted(extent, rooms[number][axis]))
    return merged[: len(rooms)]


def loop(carried: Sequence[Value], goes_on: Callable[..., Value], step: Body) -> list[Value]:
    """Replace the carried values by `step` of them, for as long as `goes_on` of them holds."""
    builder, types = carried[0].builder, [value.ssa.type for value in carried]
    with _inside(builder, before := Block(arg_types=types)) as values:
        builder.append(scf.ConditionOp(_bit(goes_on(*values)), *before.args))
    with _inside(builder, after := Block(arg_types=types)) as values:
        following = list(map(_like, step(*values), values))
        builder.append(scf.YieldOp(*(value.ssa for value in following)))
    op = scf.WhileOp([value.ssa for value in carried], types, Region(before), Region(after))
    return [Value(builder, result) for result in builder.append(op).results]


def repeat(start: Dim, stop: Dim | Value, carried: Sequence[Value], step: Body) -> list[Value]:
    """A loop whose `step` first gets the number of the round, as a scalar tensor."""
    first = carried[0].builder.value(start, I64)
    return loop([first, *carried], lambda n, *_: n < stop, lambda n, *x: [n + 1, *step(n, *x)])[1:]


@contextmanager
def _inside(builder: GraphBuilder, block: Block) -> Iterator[list[Value]]:
    outside = builder.block, builder.symbols.data, builder.origin
    builder.block, builder.symbols.data = block, builder.symbols.data.inner()
    try:
        yield [Value(builder, argument) for argument in block.args]
    finally:
        builder.block, builder.symbols.data, builder.origin = outside


def _bit(condition: Value) -> SSAValue:
    scalar = condition.cast(BOOL).reshape(())
    return condition.builder.append(tensor.ExtractOp(scalar.ssa, [], i1)).results[0]


def _room(builder: GraphBuilder) -> Callable[[Dim, Dim], Dim]:
    largest = builder.symbols.data.largest
    return lambda a, b: a if a == b else greatest(largest(a), largest(b))


def _padded(x: Value, shape: Shape) -> Value:
    after = tuple(room - extent for room, extent in zip(shape, x.shape, strict=True))
    if all(width == 0 for width in after):
        return x
    return x.apply(itc.PadOp, x.like(0), (0,) * x.rank, after)


def _like(new: Value, old: Value) -> Value:
    if new.rank == old.rank and depends_on_data(*new.shape, *old.shape):
        new = conformed(new, old.shape)
    if new.ssa.type != tensor_type(old.shape, old.dtype):
        raise UnsupportedError("a value that the loop carries changes its shape or its dtype")
    return new


def scan(
    builder: GraphBuilder,
    count: Dim,
    carried: Sequence[Value],
    step: Body,
    goes_on: Callable[..., Value] | None = None,
) -> tuple[list[Value], list[Value]]:
    """The last carried values, and the further results of all `count` rounds, stacked.

    It ends early unless `goes_on` of the carried values holds. The first round runs ahead of the
    loop, since it shows what room those results need.
    """
    refuse_if(count == 0, "it has no steps")
    if goes_on or may_be_empty(count):
        starts = (builder.value(count, I64) > 0) & (goes_on(*carried) if goes_on else True)
        require(starts, "a loop that stacks its results has no steps")
    width, first = len(carried), step(builder.value(0, I64), *carried)
    stacks = [row.broadcast([count, *row.shape]) for row in first[width:]]

    def continues(number: Value, *values: Value) -> Value:
        return (number < count) & (goes_on(*values[:width]) if goes_on else True)

    def stacking(number: Value, *values: Value) -> list[Value]:
        results, at = step(number, *values[:width]), number.reshape([1])
        rows = (x.reshape([1, *x.shape]) for x in map(_like, results[width:], first[width:]))
        pairs = zip(values[width:], rows, strict=True)
        return [
            number + 1,
            *results[:width],
            *(x.apply(itc.ScatterOp, at, row) for x, row in pairs),
        ]

    last = [builder.value(1, I64), *first[:width], *stacks]
    rounds, *last = last if count == 1 else loop(last, continues, stacking)
    made = counted(rounds, count) if goes_on else count
    return last[:width], [stack.narrow(0, 0, made) for stack in last[width:]]
