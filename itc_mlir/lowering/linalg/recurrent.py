"""Recurrent layers: a loop where the number of steps varies, and unrolled where it is fixed."""

from functools import partial

from xdsl.dialects import arith
from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, shape_of
from itc_mlir.lowering.linalg.bodies import Body, Code, Tensor
from itc_mlir.lowering.linalg.builder import TensorBuilder, lowering
from itc_mlir.lowering.linalg.movement import concatenate
from itc_mlir.lowering.scalar.builder import Element
from itc_mlir.lowering.scalar.functions import recurrent_cell
from itc_mlir.support.sizes import is_fixed


@lowering.register
def _recurrent(
    op: itc.RecurrentOp, b: TensorBuilder, x: Tensor, initial: Tensor, *weights: Tensor
) -> Tensor:
    steps, is_backward = x.shape[0], op.backward is not None
    initial = b.reshape(initial, (1, *initial.shape))

    def row(b: TensorBuilder, whole: Tensor, time: int | SSAValue) -> Tensor:
        return b.slice(whole, (time, 0, 0), (1, *whole.shape[1:]), (1, 1, 1))

    def in_loop(code: Code, count: SSAValue, carried: SSAValue) -> list[SSAValue]:
        inner = TensorBuilder(b.portable)
        inner.code = code
        time = code.add(arith.SubiOp(code.as_index(steps - 1), count)) if is_backward else count
        later = code.add(arith.AddiOp(time, code.as_index(1)))
        before, after = (later, time) if is_backward else (time, later)
        # IREE can lose the value that a loop starts with, so each step puts the first state in.
        states = inner.insert(initial, Tensor(carried, F32), (steps * is_backward, 0, 0))
        state = _step(op, inner, row(inner, x, time), row(inner, states, before), *weights)
        return [inner.insert(state, states, (after, 0, 0)).ssa]

    shape = shape_of(op.result)
    if not is_fixed(steps):
        (states,) = b.code.loop(steps, [b.empty((steps + 1, *shape[1:]), F32).ssa], in_loop)
        return b.slice(Tensor(states, F32), (1 - is_backward, 0, 0), shape, (1, 1, 1))
    state, states = initial, b.empty(shape, F32)
    for time in range(steps)[:: -1 if is_backward else 1]:
        state = _step(op, b, row(b, x, time), state, *weights)
        states = b.insert(state, states, (time, 0, 0))
    return states


def _step(
    op: itc.RecurrentOp,
    b: TensorBuilder,
    inputs: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor | None = None,
) -> Tensor:
    from_hidden, cell = _times_transposed(b, state, weight), op.cell.data

    def columns(whole: Tensor, first: int) -> Tensor:
        *outer, _ = whole.shape
        return b.slice(
            whole, (*[0] * len(outer), first), (*outer, op.size), (1,) * len(whole.shape)
        )

    starts = range(0, weight.shape[0], op.size)
    gates = [[columns(whole, first) for first in starts] for whole in (inputs, from_hidden, bias)]
    carried = columns(state, state.shape[2] - op.size)

    def part(number: int, body: Body) -> Element:
        from_input, products, biases = ([*map(body.read, parts)] for parts in gates)
        sums = [*map(Element.__add__, products, biases)]
        return recurrent_cell(cell, from_input, sums, body.read(carried))[number]

    shape, count = (*state.shape[:2], op.size), 2 if cell == "lstm" else 1
    hidden, *memory = (b.map(shape, partial(part, number)) for number in range(count))
    hidden = _times_transposed(b, hidden, projection) if projection else hidden
    return concatenate(b, [hidden, *memory], 2) if memory else hidden


def _times_transposed(b: TensorBuilder, rows: Tensor, weight: Tensor) -> Tensor:
    """It reads only as many of each row's elements as the weight has columns."""
    rows = b.slice(rows, (0, 0, 0), (*rows.shape[:2], weight.shape[1]), (1, 1, 1))

    def term(body: Body) -> Element:
        *row, column = body.axes
        return body.read(rows, [*row, *body.taps]) * body.read(weight, [column, *body.taps])

    return b.reduce("sum", (*rows.shape[:2], weight.shape[0]), weight.shape[1:], term)
