"""A recurrent layer. Each task takes a few sequences through all their steps.

Large weights are instead shared out, so that each core reads only a slice of them. The threads must
then meet after every step, so the loop over time is one of the scheduler's.
"""

from dataclasses import dataclass

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, F32, I64
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, Span, View
from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.general.copies import copy, reshaped, with_dense_rows
from itc_mlir.lowering.kernels.plan import Jump, Launch
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.arithmetic import FloatProduct
from itc_mlir.lowering.kernels.products.packing import pack
from itc_mlir.lowering.kernels.products.tiles import MOST_VECTORS, Accumulators
from itc_mlir.lowering.scalar.functions import recurrent_cell
from itc_mlir.support.sizes import least
from itc_mlir.support.targets import CACHE_LINE, KIB

_SEQUENCES = 4
"""That share each load of the weights."""
_LEAST_SLICE_BYTES = 256 * KIB
"""Reading so much takes several times as long as a meeting of the threads."""


@dataclass(frozen=True)
class _Layer:
    op: itc.RecurrentOp
    x: View
    hidden: View
    """`[gate, vector, feature, lane]`. The projection has no axis of gates."""
    bias: View
    projection: View | None
    states: View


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
    projection = op.projection and _packed(planner, planner.view(op.projection), 1)[0]
    hidden = _packed(planner, planner.view(op.weight), op.GATES[op.cell.data])
    layer = _Layer(op, x, hidden, planner.view(op.bias), projection, states)
    work = steps * batch * x.shape[2] * op.hidden_size
    slices = min(planner.threads, hidden.buffer.bytes // _LEAST_SLICE_BYTES)
    if slices < 2 or projection:
        tasks = least(batch, planner.threads_for(work // planner.target.lanes))
        planner.launch("recurrent", (tasks,), _run, layer, tasks, multiply_adds=work)
        return
    grid = (planner.threads // slices, slices)
    counters, is_done = View.allocate((*grid, CACHE_LINE // 4), I64), View.allocate((), BOOL)
    # A profile counts all but the last round of a loop with the step before it.
    planner.launch("recurrent", (1,), _start, counters, is_done, multiply_adds=work)
    planner.launch("recurrent", grid, _run_one_step, layer, counters, is_done)
    planner.launches.append(Launch.of(Jump(-1), [is_done.buffer]))


def _packed(planner: KernelPlanner, weight: View, gates: int) -> View:
    rows, columns = weight.shape
    by_gate = reshaped(planner, weight, (1, gates, rows // gates, 1, columns))
    words = pack(planner, FloatProduct(), by_gate, None).words
    return words.in_shape(gates, words.shape[2], columns, planner.target.lanes)


def _run(k: KernelBuilder, layer: _Layer, tasks: int) -> None:
    share = k.share(k.task[0], tasks, layer.x.shape[1])
    for first in k.loop(share.start, share.stop, _SEQUENCES):
        for step in k.loop(layer.x.shape[0]):
            _step(k, layer, step, Span(first, share.stop), Span(0, layer.op.size))


def _start(k: KernelBuilder, counters: View, is_done: View) -> None:
    k.store(k.constant(True, BOOL), is_done)
    for at in k.loop(0, counters.size, counters.shape[2]):
        k.store(k.constant(0, I64), counters.in_shape(counters.size), at)


def _run_one_step(k: KernelBuilder, layer: _Layer, counters: View, is_done: View) -> None:
    """Each task counts the steps for itself."""
    (parts, slices, _), (part, slice_), (steps, batch, _) = counters.shape, k.task, layer.x.shape
    step, share = k.load(counters, part, slice_, 0), k.share(part, parts, batch)
    # Whole cache lines, so that two threads rarely write to one.
    units = k.share(slice_, slices, layer.op.size, CACHE_LINE // 4)
    for first in k.loop(share.start, share.stop, _SEQUENCES):
        _step(k, layer, k.position(step), Span(first, share.stop), units)
    k.store(step + 1, counters, part, slice_, 0)
    with k.when(k.compare("eq", k.number(part + slice_), 0)):
        k.store(step + 1 >= k.number(steps), is_done)


def _step(k: KernelBuilder, layer: _Layer, step: Position, sequences: Span, units: Span) -> None:
    """For the first few of the sequences."""
    k.contract = True
    op, (gates, _, _, lanes), first = layer.op, layer.hidden.shape, sequences.start
    count, sums = k.least(_SEQUENCES, sequences.stop - first), _sums(k, layer.hidden)
    time = step if op.backward is None else layer.x.shape[0] - 1 - step
    ends = (time, time + 1) if op.backward is None else (time + 1, time)
    before, after = (layer.states[end].narrowed(0, first, _SEQUENCES) for end in ends)
    hidden = k.scratch([_SEQUENCES, op.size], F32) if layer.projection else after
    own = Span(units.start // lanes, ceil_div(units.stop, lanes))  # pyright: ignore[reportArgumentType]
    for turn in k.loop(gates):
        # Every other step starts with the gate that the last one left in the cache.
        gate = turn + k.position(k.number(step % 2) * k.number(gates - 1 - 2 * turn))
        _multiply(k, before, count, layer.hidden[gate], own, sums[gate])
    for row in k.loop(count):
        terms = layer.x[time, first + row].in_shape(gates, op.size), sums.permuted((1, 0, 2))[row]
        _update(k, layer, terms, units, before[row], hidden[row], after[row])
    if layer.projection:
        projected = _sums(k, layer.projection)
        _multiply(k, hidden, count, layer.projection, Span(0, layer.projection.shape[0]), projected)
        for row in k.loop(count):
            for at, width in k.tiles(op.hidden_size, lanes):
                k.store(k.load(projected, row, at, lanes=width), after, row, at)


def _sums(k: KernelBuilder, weights: View) -> View:
    *gates, vectors, _, lanes = weights.shape
    return k.scratch([*gates, _SEQUENCES, vectors * lanes], F32)


def _multiply(
    k: KernelBuilder, rows: View, count: Position, weights: View, vectors: Span, sums: View
) -> None:
    (_, depth, lanes), zero = weights.shape, k.splat(0, F32, k.target.lanes)
    for top, height in k.tiles(count, _SEQUENCES):
        widest = min(MOST_VECTORS, (k.target.registers - 1) // (height + (height > 1)))
        for at, width in k.tiles(vectors.stop - vectors.start, widest):
            first, totals = vectors.start + at, Accumulators(k, [[zero] * width] * height)
            for feature in k.loop(depth):
                loaded = [k.load(weights, first + v, feature, 0, lanes=lanes) for v in range(width)]
                for row in range(height):
                    totals.multiply_add(row, k.load(rows, top + row, feature), loaded)
            totals.store(sums.sliced((top, first * lanes), (height, width * lanes)))


def _update(
    k: KernelBuilder,
    layer: _Layer,
    terms: tuple[View, View],
    units: Span,
    before: View,
    hidden: View,
    after: View,
) -> None:
    """`terms` are the projected input and the product with the hidden state, by gate."""
    op, gates = layer.op, range(layer.hidden.shape[0])
    carried, bias = before.size - op.size, layer.bias.in_shape(len(gates), op.size)
    for at, lanes in k.tiles(op.size, k.target.lanes, units):
        inputs, sums, biases = (
            [k.load(term, gate, at, lanes=lanes) for gate in gates] for term in (*terms, bias)
        )
        sums = [total + bias for total, bias in zip(sums, biases, strict=True)]
        state = k.load(before, carried + at, lanes=lanes)
        new, *memory = recurrent_cell(op.cell.data, inputs, sums, state)
        k.store(new, hidden, at)
        for value in memory:
            k.store(value, after, carried + at)
