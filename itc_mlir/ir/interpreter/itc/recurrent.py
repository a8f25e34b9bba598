"""Recurrent layers."""

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import Array, shape_of
from itc_mlir.ir.interpreter.execution import semantics


@semantics.register
def _recurrent(
    op: itc.RecurrentOp, x: Array, state: Array, weight: Array, bias: Array, *projection: Array
) -> Array:
    states = np.empty(shape_of(op.result), x.dtype)
    for time in range(len(x))[:: 1 if op.backward is None else -1]:
        hidden, memory = np.split(state, [op.hidden_size], -1)
        from_hidden = hidden @ weight.T + bias
        if op.cell.data == "lstm":
            admit, keep, candidate, emit = np.split(from_hidden + x[time], 4, -1)
            memory = _sigmoid(keep) * memory + _sigmoid(admit) * np.tanh(candidate)
            hidden = _sigmoid(emit) * np.tanh(memory)
        elif op.cell.data == "gru":
            reset, update, _ = np.split(_sigmoid(from_hidden + x[time]), 3, -1)
            candidate = np.tanh(x[time, :, -op.size :] + reset * from_hidden[:, -op.size :])
            hidden = (hidden - candidate) * update + candidate
        else:
            total = from_hidden + x[time]
            hidden = np.tanh(total) if op.cell.data == "rnn_tanh" else np.maximum(total, 0)
        hidden = hidden @ projection[0].T if projection else hidden
        state = states[time] = np.concatenate([hidden, memory], -1)
    return states


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))
