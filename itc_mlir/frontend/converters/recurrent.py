"""LSTM, GRU and plain recurrent layers: a loop over time, or for a few steps, unrolled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32
from itc_mlir.frontend.converters.activations import TRAINING
from itc_mlir.frontend.converters.registry import Call, converts, refuse_if
from itc_mlir.frontend.loops import MOST_UNROLLED_STEPS
from itc_mlir.graph.values import Value, concat
from itc_mlir.sizes import is_fixed

State = Sequence[Value]
"""The hidden state, and for an LSTM the cell state after it."""
Cell = Callable[[Value, Value, State], State]
"""From the projected input, the projected hidden state and the state, to the next state."""


def _gates(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [x.slice(-1, gate * width, (gate + 1) * width) for gate in range(count)]


def _lstm(from_input: Value, from_hidden: Value, state: State) -> State:
    admit, keep, candidate, emit = _gates(from_hidden + from_input, 4)
    admit, keep, emit = (gate.apply(itc.SigmoidOp) for gate in (admit, keep, emit))
    memory = keep * state[1] + admit * candidate.apply(itc.TanhOp)
    return emit * memory.apply(itc.TanhOp), memory


def _gru(from_input: Value, from_hidden: Value, state: State) -> State:
    inputs, hiddens = _gates(from_input, 3), _gates(from_hidden, 3)
    reset, update = ((inputs[gate] + hiddens[gate]).apply(itc.SigmoidOp) for gate in (0, 1))
    candidate = (inputs[2] + reset * hiddens[2]).apply(itc.TanhOp)
    return [(state[0] - candidate) * update + candidate]


def _plain(activation: type[itc.UnaryOp]) -> Cell:
    return lambda from_input, from_hidden, _: [(from_hidden + from_input).apply(activation)]


_CELLS = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": _plain(itc.TanhOp),
    "rnn_relu": _plain(itc.ReluOp),
}


@dataclass(frozen=True)
class _Layer:
    """One direction of one layer."""

    cell: str
    input_weight: Value
    hidden_weight: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None

    def project(self, x: Value) -> Value:
        return x.apply(itc.LinearOp, self.input_weight, self.input_bias)

    def step(self, from_input: Value, state: State) -> State:
        from_hidden = state[0].apply(itc.LinearOp, self.hidden_weight, self.hidden_bias)
        hidden, *rest = _CELLS[self.cell](from_input, from_hidden, state)
        return [hidden.apply(itc.LinearOp, self.projection) if self.projection else hidden, *rest]

    def run(self, x: Value, state: State, backward: bool) -> tuple[Value, State]:
        """The hidden states for `[time, batch, features]`, and the last state."""
        # The inputs do not depend on the state, so one product serves every step.
        projected, hiddens, order = self.project(x), list[Value](), -1 if backward else 1
        is_long = not is_fixed(x.shape[0]) or x.shape[0] > MOST_UNROLLED_STEPS
        if is_long and x.dtype == F32:
            return self._loop(projected, state, backward)
        for time in range(x.shape[0])[::order]:
            state = self.step(projected.slice(0, time, time + 1), state)
            hiddens.append(state[0])
        return concat(hiddens[::order], 0), state

    def _loop(self, projected: Value, state: State, backward: bool) -> tuple[Value, State]:
        initial, size = concat(state, -1), state[0].shape[-1]
        bias = self.hidden_bias or projected.like(np.zeros(projected.shape[-1]))
        operands = projected, initial.reshape(initial.shape[1:]), self.hidden_weight, bias
        states = projected.builder.add(
            itc.RecurrentOp, self.cell, *operands, self.projection, backward
        )
        last = states.narrow(0, 0 if backward else states.shape[0] - 1, 1)
        finals = [last.slice(-1, 0, size), last.slice(-1, size, None)]
        return states.slice(-1, 0, size), finals[: len(state)]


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
            layer = _Layer(cell, own[0], own[1], *no_biases, *own[2:])
            state = [part.slice(0, n, n + 1) for part in _as_state(initial)]
            output, final = layer.run(x, state, backward=n > first)
            outputs.append(output)
            finals.append(final)
        x = concat(outputs, -1)
    stacked = (concat(parts, 0) for parts in zip(*finals, strict=True))
    return [x.move_axis(0, 1) if batch_first else x, *stacked]


@converts("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def single_step(call: Call, x: Value, state: Value | State, *weights: Value) -> State:
    layer = _Layer(call.name.removesuffix("_cell"), *weights)
    return layer.step(layer.project(x), _as_state(state))


def _as_state(state: Value | State) -> State:
    return [state] if isinstance(state, Value) else state
