"""Branches and loops. A subgraph arrives as a function that imports it where it is called."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import onnx
from xdsl.utils.exceptions import VerifyException

from itc_mlir.dialects.types import I64
from itc_mlir.importers.graph.control import Body, branch, counted, loop, scan
from itc_mlir.importers.graph.movement import flipped
from itc_mlir.importers.graph.noise import derived_seed
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value, concat
from itc_mlir.importers.onnx.model_file import array_of
from itc_mlir.importers.onnx.registry import (
    AlreadyRefused,
    Node,
    StartAgain,
    Subgraph,
    Tensors,
    converts,
)
from itc_mlir.importers.onnx.shapes import ints, sizes_in, with_shape
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import is_fixed, lowest

_LONGEST_PLANNED_LOOP = 1 << 16
"""A longer limit is no guide to the memory that a loop's stacked results need."""
_MOST_UNROLLED_ROUNDS = 256


@converts("If")
def if_(
    node: Node, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph
) -> Sequence[Value]:
    symbols = node.builder.symbols
    kind = tuple(one.op_type for one in (*then_branch.proto.node, *else_branch.proto.node))
    before, known = len(symbols.margins), sizes_in(condition)
    if known is None:
        return branch(condition, then_branch, else_branch)
    if kind in node.session.decided or all(lowest(m) >= 0 for m in symbols.margins[before:]):
        return then_branch() if known[0] else else_branch()
    # The sizes decide. Both branches stay if their results can stand for each other.
    del symbols.margins[before:]
    outside, symbols.is_in_size_branch = symbols.is_in_size_branch, True
    try:
        results = branch(condition, then_branch, else_branch)
        if all(x.is_float for x in results):
            return results
    except (
        AlreadyRefused,
        UnsupportedError,
        VerifyException,
        ValueError,
        AttributeError,
        IndexError,
    ):
        pass
    finally:
        symbols.is_in_size_branch = outside
    node.session.decided.add(kind)
    raise StartAgain


@converts("Loop")
def loop_(
    node: Node, limit: Value | None, condition: Value | None = None, *carried: Any, body: Subgraph
) -> list[Any]:
    """As in ONNX Runtime, the body's condition counts even if the node is given none."""
    is_steady = (not condition or sizes_in(condition) == [1]) and _keeps_going(body.proto)
    refuse_if(not limit and is_steady, "it never ends")
    builder, width, step = node.builder, len(carried), _with_own_seeds(node, body)
    true, limit = builder.constant(True), limit and limit.reshape(())
    if any(isinstance(x, Tensors) for x in carried):
        refuse_if(len(node.outputs) > width, "it carries a sequence, and stacks its results")
        return _unrolled(limit, condition, carried, step, true)

    def goes_on(number: Value, holds: Value, *_: Value) -> Value:
        return holds & (number < limit if limit else True)

    def one_round(number: Value, holds: Value, *values: Value) -> list[Value]:
        holds, *results = step(number, holds, *values)
        return [number + 1, holds.reshape(()), *results]

    def without_stacks() -> list[Value]:
        return loop(first, goes_on, lambda *values: one_round(*values)[: width + 2])

    first = [builder.value(0, I64), (condition or true).reshape(()), *carried]
    if len(node.outputs) <= width:
        return without_stacks()[2:]
    (most,) = (limit and sizes_in(limit)) or [None]
    stops = not is_steady  # Sizes stay fixed unless the body can end the loop.
    if most is None or (is_fixed(most) and most > _LONGEST_PLANNED_LOOP):
        # Nothing tells how much room the stacks need, so the rounds are counted first.
        draws, most, stops = node.session.draws, counted(without_stacks()[0], None), False
        refuse_if(node.session.draws > draws, "it stacks random results, and has no short limit")
    last, stacks = scan(
        builder, most, first, lambda _, *x: one_round(*x), goes_on if stops else None
    )
    return [*last[2:], *stacks]


def _keeps_going(body: onnx.GraphProto) -> bool:
    """Whether the body gives back its condition, or a constant that is true."""
    name = body.output[0].name
    for node in reversed(body.node):
        if name in node.output and node.op_type in ("Identity", "Cast"):
            name = node.input[0]
        elif name in node.output:
            is_tensor = node.op_type == "Constant" and node.attribute[0].HasField("t")
            return is_tensor and bool(array_of(node.attribute[0].t).all())
    stored = (array_of(one).all() for one in body.initializer if one.name == name)
    return name == body.input[1].name or any(stored)


def _with_own_seeds(node: Node, body: Body) -> Body:
    """Each round draws other random numbers."""

    def one_round(number: Value, *values: Value) -> Sequence[Value]:
        session = node.session
        outside, session.seed = session.seed, derived_seed(session.seed, number)
        try:
            return body(number, *values)
        finally:
            session.seed = outside

    return one_round


def _unrolled(
    limit: Value | None, condition: Value | None, carried: Sequence[Any], step: Body, true: Value
) -> list[Any]:
    """A sequence's length must be known, so each round is built by itself."""
    (count,) = ints(limit, "trip count") if limit else [_MOST_UNROLLED_ROUNDS + 1]
    holds = condition or true
    for number in range(min(count, _MOST_UNROLLED_ROUNDS + 1)):
        if not ints(holds, "condition")[0]:
            break
        refuse_if(
            number == _MOST_UNROLLED_ROUNDS, f"it carries a sequence for over {number} rounds"
        )
        holds, *carried = step(true.builder.constant(number, I64), true, *carried)
    return [*carried]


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
    if node.opset < 9:  # It then has a batch axis.
        refuse_if(inputs[0], "its series have lengths of their own")
        one = partial(scan_, replace(node, opset=9), body=body, num_scan_inputs=num_scan_inputs)
        rows = [one(*(x.gather(n, 0) for x in inputs[1:])) for n in range(inputs[1].shape[0])]
        return [
            concat([x.with_rank(x.rank + 1) for x in each], 0) for each in zip(*rows, strict=True)
        ]
    read = zip_longest(inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions)
    series = [flipped(x.move_axis(axis or 0, 0), [0] * bool(back)) for x, axis, back in read]
    series = [with_shape(x, (series[0].shape[0], *x.shape[1:])) for x in series]

    def step(number: Value, *state: Value) -> list[Value]:
        return [*body(*state, *(x.gather(number, 0) for x in series))]

    last, stacks = scan(
        node.builder, series[0].shape[0], inputs[:-num_scan_inputs], _with_own_seeds(node, step)
    )
    written = zip_longest(stacks, scan_output_axes, scan_output_directions)
    return [
        *last,
        *(flipped(x, [0] * bool(back)).move_axis(0, axis or 0) for x, axis, back in written),
    ]
