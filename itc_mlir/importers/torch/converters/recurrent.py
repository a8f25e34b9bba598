"""Stacks of recurrent layers, and single cells."""

from collections.abc import Sequence
from typing import Any

from itc_mlir.importers.graph.recurrent import RecurrentLayer, State
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value, concat
from itc_mlir.importers.torch.converters.activations import TRAINING
from itc_mlir.importers.torch.converters.registry import Call, converts


@converts("lstm.input gru.input rnn_tanh.input rnn_relu.input")
def recurrent(call: Call, *arguments: Any) -> list[Value]:
    return stack_of_layers(call, call.name, *arguments)


@converts("itc::recurrent")
def stack_of_layers(
    call: Call,
    cell: str,
    x: Value,
    initial: Value | State,
    weights: Sequence[Value],
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    refuse_if(training and dropout and depth > 1, TRAINING)
    directions, finals = 2 if bidirectional else 1, list[State]()
    per_layer = len(weights) // (depth * directions)
    x = x.move_axis(1, 0) if batch_first else x
    for first in range(0, depth * directions, directions):
        outputs = list[Value]()
        for n in range(first, first + directions):
            own = weights[n * per_layer : (n + 1) * per_layer]
            no_biases = [] if has_biases else [None, None]
            layer = RecurrentLayer(cell, own[0], own[1], *no_biases, *own[2:])
            state = [part.slice(0, n, n + 1) for part in _as_state(initial)]
            output, final = layer.run(x, state, backward=n > first)
            outputs.append(output)
            finals.append(final)
        x = concat(outputs, -1)
    stacked = (concat(parts, 0) for parts in zip(*finals, strict=True))
    return [x.move_axis(0, 1) if batch_first else x, *stacked]


@converts("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def single_step(call: Call, x: Value, state: Value | State, *weights: Value) -> State:
    layer = RecurrentLayer(call.name.removesuffix("_cell"), *weights)
    return layer.step(layer.project(x), _as_state(state))


def _as_state(state: Value | State) -> State:
    return [state] if isinstance(state, Value) else state
