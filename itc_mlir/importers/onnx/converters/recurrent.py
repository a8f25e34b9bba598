"""LSTM, GRU and RNN. PyTorch's forms of them have a kernel, and the others run as a plain loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.importers.graph.control import scan
from itc_mlir.importers.graph.movement import flipped
from itc_mlir.importers.graph.recurrent import RecurrentLayer, State, gates
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value, concat
from itc_mlir.importers.onnx.registry import Node, converts
from itc_mlir.importers.onnx.shapes import sizes_in, with_shape

_FUNCTIONS = {"sigmoid": itc.SigmoidOp, "tanh": itc.TanhOp, "relu": itc.ReluOp}
_USUAL_FUNCTIONS = {
    "LSTM": ["sigmoid", "tanh", "tanh"],
    "GRU": ["sigmoid", "tanh"],
    "RNN": ["tanh"],
}
_GATE_ORDERS = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
"""Where PyTorch's gates stand among ONNX's."""


@dataclass(frozen=True)
class _Direction:
    layer: RecurrentLayer
    functions: Sequence[str]
    peepholes: Value | None
    resets_first: bool
    """Whether a GRU's reset gate comes before the product with the hidden state."""

    def run(
        self, x: Value, state: State, lengths: Value | None, backward: bool
    ) -> tuple[Value, State]:
        is_usual = self.layer.cell.startswith("rnn_") or self.functions in _USUAL_FUNCTIONS.values()
        if is_usual and not (self.peepholes or self.resets_first or lengths):
            return self.layer.run(x, state, backward)
        projected, steps = self.layer.project(x), x.shape[0]

        def step(number: Value, *old: Value) -> list[Value]:
            time = steps - 1 - number if backward else number
            new = self._next(projected.gather(time.reshape([1]), 0), old)
            is_live = lengths.along(1, 3) > time if lengths else x.builder.constant(True)
            kept = (a.where(is_live, b) for a, b in zip(new, old, strict=True))
            return [*kept, new[0].where(is_live, 0).reshape(new[0].shape[1:])]

        last, (hiddens,) = scan(x.builder, steps, state, step)
        return flipped(hiddens, [0] * backward), last

    def _next(self, from_input: Value, state: State) -> State:
        layer, functions = self.layer, [_FUNCTIONS[name] for name in self.functions]
        gate, inner, outer = (functions * 3)[:3]
        from_hidden = state[0].apply(itc.LinearOp, layer.hidden_weight, layer.hidden_bias)
        if layer.cell == "lstm":
            admit, keep, candidate, emit = gates(from_input + from_hidden, 4)
            to_admit, to_emit, to_keep = gates(self.peepholes, 3) if self.peepholes else (0, 0, 0)
            admit, keep = (
                (admit + state[1] * to_admit).apply(gate),
                (keep + state[1] * to_keep).apply(gate),
            )
            memory = keep * state[1] + admit * candidate.apply(inner)
            return (emit + memory * to_emit).apply(gate) * memory.apply(outer), memory
        if layer.cell != "gru":
            return [(from_input + from_hidden).apply(gate)]
        reset, update, _ = (part.apply(gate) for part in gates(from_input + from_hidden, 3))
        if self.resets_first:
            from_hidden = (reset * state[0]).apply(
                itc.LinearOp, layer.hidden_weight, layer.hidden_bias
            )
        recalled = gates(from_hidden, 3)[2] * (1 if self.resets_first else reset)
        candidate = (gates(from_input, 3)[2] + recalled).apply(inner)
        return [(state[0] - candidate) * update + candidate]


@converts("LSTM GRU RNN")
def recurrent(
    node: Node,
    x: Value,
    input_weights: Value,
    hidden_weights: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str,
    layout: int = 0,
    linear_before_reset: int = 1,
    activations: Sequence[str] = (),
    _hidden_size: int = 0,
) -> list[Value]:
    order, usual = _GATE_ORDERS[node.op], _USUAL_FUNCTIONS[node.op]
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    names = [name.lower() for name in activations] or usual * 2
    refuse_if({*names} - _FUNCTIONS.keys(), "its activations must be Sigmoid, Tanh or Relu")
    x = x.move_axis(layout, 0)
    x = with_shape(x, (*x.shape[:2], input_weights.shape[2]))
    shape = len(backwards), x.shape[1], hidden_weights.shape[2]
    initial = [
        with_shape(part.move_axis(layout, 0), shape) if part else x.like(0).broadcast(shape)
        for part in (hidden, memory)[: 1 + (node.op == "LSTM")]
    ]
    if lengths and all(length == x.shape[0] for length in sizes_in(lengths) or [0]):
        lengths = None

    def reordered(rows: Value) -> Value:
        return (
            rows.reshape([len(order), shape[2], *rows.shape[1:]])
            .gather(np.array(order), 0)
            .reshape(rows.shape)
        )

    outputs, finals = list[Value](), list[State]()
    for n, backward in enumerate(backwards):
        functions = names[n * len(usual) : (n + 1) * len(usual)]
        weights = [input_weights.gather(n, 0), hidden_weights.gather(n, 0)]
        weights += gates(biases.gather(n, 0), 2) if biases else []
        cell = (
            f"rnn_{functions[0]}"
            if node.op == "RNN" and functions != ["sigmoid"]
            else node.op.lower()
        )
        layer = RecurrentLayer(cell, *map(reordered, weights))
        one = _Direction(
            layer, functions, peepholes and peepholes.gather(n, 0), not linear_before_reset
        )
        y, final = one.run(x, [part.narrow(0, n, 1) for part in initial], lengths, backward)
        outputs.append(y.reshape([y.shape[0], 1, *y.shape[1:]]))
        finals.append(final)
    last = (concat(parts, 0).move_axis(0, layout) for parts in zip(*finals, strict=True))
    return [concat(outputs, 1).move_axis(2, 0) if layout else concat(outputs, 1), *last]
