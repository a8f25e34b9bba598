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
from itc_mlir.sizes import is_fixed


@lowering.register
def _recurrent(
    op: itc.RecurrentOp, b: TensorBuilder, x: Tensor, initial: Tensor, *weights: Tensor
) -> Tensor:
    def advance(
        b: TensorBuilder, time: int | SSAValue, state: Tensor, states: Tensor
    ) -> list[Tensor]:
        inputs = b.slice(x, (time, 0, 0), (1, *x.shape[1:]), (1, 1, 1))
        state = _step(op, b, inputs, state, *weights)
        return [state, b.insert(state, states, (time, 0, 0))]

    def in_loop(code: Code, time: SSAValue, *carried: SSAValue) -> list[SSAValue]:
        inner = TensorBuilder(b.portable)
        inner.code = code
        if op.backward is not None:
            time = code.add(arith.SubiOp(code.as_index(x.shape[0] - 1), time))
        return [one.ssa for one in advance(inner, time, *(Tensor(c, F32) for c in carried))]

    state, states = b.reshape(initial, (1, *initial.shape)), b.empty(shape_of(op.result), F32)
    if not is_fixed(x.shape[0]):
        return Tensor(b.code.loop(x.shape[0], [state.ssa, states.ssa], in_loop)[1], F32)
    for time in range(x.shape[0])[:: 1 if op.backward is None else -1]:
        state, states = advance(b, time, state, states)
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
