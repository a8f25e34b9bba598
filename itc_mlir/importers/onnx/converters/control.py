"""Branches and loops. A subgraph arrives as a function that imports it where it is called."""

from collections.abc import Sequence
from itertools import zip_longest

from itc_mlir.dialects.types import I64
from itc_mlir.importers.graph.control import Body, branch, loop, scan
from itc_mlir.importers.graph.movement import flipped
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.onnx.registry import Node, converts
from itc_mlir.importers.onnx.shapes import ints, sizes_in, with_shape


@converts("If")
def if_(node: Node, condition: Value, *, then_branch: Body, else_branch: Body) -> Sequence[Value]:
    if (known := sizes_in(condition)) is None:
        return branch(condition, then_branch, else_branch)
    return then_branch() if known[0] else else_branch()


@converts("Loop")
def loop_(
    node: Node, limit: Value | None, condition: Value | None = None, *carried: Value, body: Body
) -> list[Value]:
    true = node.builder.constant(True)
    if len(node.outputs) > len(carried):
        refuse_if(limit is None, "it stacks its results, but has no trip count")

        def counted_round(number: Value, *values: Value) -> list[Value]:
            goes_on, *results = body(number, true, *values)
            is_steady = not condition or sizes_in(condition) == sizes_in(goes_on) == [1]
            refuse_if(not is_steady, "it stacks its results, and may stop early")
            return results

        last, stacks = scan(node.builder, ints(limit or 0, "trip count")[0], carried, counted_round)
        return [*last, *stacks]
    refuse_if(not limit and not condition, "it never ends")

    def goes_on(number: Value, holds: Value, *_: Value) -> Value:
        return (holds if condition else true) & (number < limit.reshape(()) if limit else True)

    def one_round(number: Value, holds: Value, *values: Value) -> list[Value]:
        holds, *results = body(number, holds, *values)
        return [number + 1, holds.reshape(()), *results]

    first = [node.builder.value(0, I64), (condition or true).reshape(()), *carried]
    return loop(first, goes_on, one_round)[2:]


@converts("Scan")
def scan_(
    node: Node,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    refuse_if(node.opset < 9, "it has a batch axis, as it did before opset 9")
    read = zip_longest(inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions)
    series = [flipped(x.move_axis(axis or 0, 0), [0] * bool(back)) for x, axis, back in read]
    series = [with_shape(x, (series[0].shape[0], *x.shape[1:])) for x in series]

    def step(number: Value, *state: Value) -> list[Value]:
        return [*body(*state, *(x.gather(number, 0) for x in series))]

    last, stacks = scan(node.builder, series[0].shape[0], inputs[:-num_scan_inputs], step)
    written = zip_longest(stacks, scan_output_axes, scan_output_directions)
    return [
        *last,
        *(flipped(x, [0] * bool(back)).move_axis(0, axis or 0) for x, axis, back in written),
    ]
