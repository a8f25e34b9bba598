"""A recurrent layer as one kernel. Each task takes a few sequences through all their steps."""

from dataclasses import dataclass

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.general.copies import copy, with_dense_rows
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.arithmetic import FloatProduct
from itc_mlir.lowering.kernels.products.packing import pack
from itc_mlir.lowering.kernels.products.tiles import MOST_VECTORS, Accumulators
from itc_mlir.lowering.scalar.functions import recurrent_cell
from itc_mlir.support.sizes import least

_SEQUENCES = 4
"""That share each load of the weights."""


@dataclass(frozen=True)
class _Weights:
    hidden: View
    """`[vector, feature, lane]`, as is the projection."""
    bias: View
    projection: View | None


def is_recurrent(producer: Operation) -> bool:
    return isinstance(producer, itc.RecurrentOp) and not isinstance(
        producer.parent_op(), itc.FusedOp
    )


def lower_recurrent(planner: KernelPlanner, op: Operation) -> None:
    assert isinstance(op, itc.RecurrentOp)
    x, initial = with_dense_rows(planner, planner.view(op.input)), planner.view(op.initial)
    (steps, batch, _), backward = x.shape, op.backward is not None
    # With the initial state beside the first step's, every step reads its neighbour.
    states = View.allocate((steps + 1, *initial.shape), F32)
    copy(planner, initial, states[steps if backward else 0])
    planner.alias(op.result, states.narrowed(0, 0 if backward else 1, steps))
    projection = op.projection and _packed(planner, planner.view(op.projection))
    weights = _Weights(_packed(planner, planner.view(op.weight)), planner.view(op.bias), projection)
    work = steps * batch * x.shape[2] * op.hidden_size
    tasks = least(batch, planner.threads_for(work // planner.target.lanes))
    planner.launch("recurrent", (tasks,), _run, op, tasks, x, weights, states, multiply_adds=work)


def _packed(planner: KernelPlanner, weight: View) -> View:
    rows, columns = weight.shape
    words = pack(planner, FloatProduct(), weight.in_shape(1, 1, rows, 1, columns), None).words
    return words.in_shape(words.shape[2], columns, planner.target.lanes)


def _run(
    k: KernelBuilder, op: itc.RecurrentOp, tasks: int, x: View, weights: _Weights, states: View
) -> None:
    k.contract = True
    (steps, batch, _), lanes = x.shape, k.target.lanes
    sums = k.scratch([_SEQUENCES, weights.hidden.shape[0] * lanes], F32)
    unprojected = k.scratch([_SEQUENCES, op.size], F32)
    share = k.share(k.task[0], tasks, batch)
    for first in k.loop(share.start, share.stop, _SEQUENCES):
        count = k.least(_SEQUENCES, share.stop - first)
        for step in k.loop(steps):
            time = step if op.backward is None else steps - 1 - step
            ends = (time, time + 1) if op.backward is None else (time + 1, time)
            before, after = (states[end].narrowed(0, first, _SEQUENCES) for end in ends)
            _multiply(k, before, count, weights.hidden, sums)
            for row in k.loop(count):
                hidden = unprojected[row] if weights.projection else after[row]
                _update(
                    k,
                    op,
                    (x[time, first + row], sums[row], weights.bias),
                    before[row],
                    hidden,
                    after[row],
                )
            if weights.projection:
                projected = k.scratch([_SEQUENCES, weights.projection.shape[0] * lanes], F32)
                _multiply(k, unprojected, count, weights.projection, projected)
                for row in k.loop(count):
                    for at, width in k.tiles(op.hidden_size, lanes):
                        k.store(k.load(projected, row, at, lanes=width), after, row, at)


def _multiply(k: KernelBuilder, rows: View, count: Position, weights: View, sums: View) -> None:
    (vectors, depth, lanes), zero = weights.shape, k.splat(0, F32, k.target.lanes)
    for top, height in k.tiles(count, _SEQUENCES):
        for first, width in k.tiles(vectors, _widest(k, height, vectors)):
            totals = Accumulators(k, [[zero] * width] * height)
            for feature in k.loop(depth):
                loaded = [k.load(weights, first + v, feature, 0, lanes=lanes) for v in range(width)]
                for row in range(height):
                    totals.multiply_add(row, k.load(rows, top + row, feature), loaded)
            totals.store(sums.sliced((top, first * lanes), (height, width * lanes)))


def _widest(k: KernelBuilder, rows: int, vectors: int) -> int:
    """A single row needs no register for its weights."""
    most = min(MOST_VECTORS, (k.target.registers - 1) // (rows + (rows > 1)))
    return ceil_div(vectors, ceil_div(vectors, most))


def _update(
    k: KernelBuilder,
    op: itc.RecurrentOp,
    terms: tuple[View, View, View],
    before: View,
    hidden: View,
    after: View,
) -> None:
    """`terms` are the projected input, the product with the hidden state, and the bias."""
    carried, gates = before.size - op.size, range(op.GATES[op.cell.data])
    for at, lanes in k.tiles(op.size, k.target.lanes):
        inputs, sums, biases = (
            [k.load(term, gate * op.size + at, lanes=lanes) for gate in gates] for term in terms
        )
        sums = [total + bias for total, bias in zip(sums, biases, strict=True)]
        state = k.load(before, carried + at, lanes=lanes)
        new, *memory = recurrent_cell(op.cell.data, inputs, sums, state)
        k.store(new, hidden, at)
        for value in memory:
            k.store(value, after, carried + at)
