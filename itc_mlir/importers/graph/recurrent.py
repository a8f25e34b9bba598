"""LSTM, GRU and plain recurrent layers: a loop over time, or for a few steps, unrolled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32
from itc_mlir.importers.graph.values import Value, concat
from itc_mlir.support.sizes import is_fixed

MOST_UNROLLED_STEPS = 32
"""A shorter layer is unrolled, which lets quantization reach its recurrent weights."""

State = Sequence[Value]
"""The hidden state, and for an LSTM the cell state after it."""

Cell = Callable[[Value, Value, State], State]
"""From the projected input, the projected hidden state and the state, to the next state."""


def gates(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [x.slice(-1, gate * width, (gate + 1) * width) for gate in range(count)]


def _lstm(from_input: Value, from_hidden: Value, state: State) -> State:
    admit, keep, candidate, emit = gates(from_hidden + from_input, 4)
    admit, keep, emit = (gate.apply(itc.SigmoidOp) for gate in (admit, keep, emit))
    memory = keep * state[1] + admit * candidate.apply(itc.TanhOp)
    return emit * memory.apply(itc.TanhOp), memory


def _gru(from_input: Value, from_hidden: Value, state: State) -> State:
    inputs, hiddens = gates(from_input, 3), gates(from_hidden, 3)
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
class RecurrentLayer:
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
