"""Cases of `itc.recurrent`, which `op_cases` registers."""

from functools import partial

import torch
import torch.nn.functional as F
from support.op_case import case, random

from itc_mlir.dialects import itc

TIME, BATCH, SIZE, PROJECTED = 5, 3, 19, 6


def reference(cell, backward, inputs, state, weight, bias, projection=None):
    identity, states = torch.eye(len(weight)), []
    for x in inputs.flip(0) if backward else inputs:
        if cell == "lstm":
            hidden, memory = state.tensor_split([weight.shape[1]], 1)
            gates = x + F.linear(hidden, weight, bias)
            unused = torch.zeros(len(weight), SIZE)
            hidden, memory = torch.lstm_cell(gates, (memory, memory), identity, unused)
            state = torch.cat([hidden if projection is None else hidden @ projection.T, memory], 1)
        else:
            state = getattr(torch, f"{cell}_cell")(x, state, identity, weight, bias * 0, bias)
        states.append(state)
    return torch.stack(states[::-1] if backward else states)


def add(cell, backward=False, projects=False):
    rows, hidden = SIZE * itc.RecurrentOp.GATES[cell], PROJECTED if projects else SIZE
    state = random(BATCH, hidden + SIZE * (cell == "lstm"))
    shapes = [(rows, hidden), (rows,), *[(hidden, SIZE)] * projects]
    case(
        f"recurrent_{cell}{'_projected' * projects}",
        partial(itc.RecurrentOp, cell, backward=backward),
        partial(reference, cell, backward),
        *(random(TIME, BATCH, rows), state),
        *(random(*shape, low=-0.3, high=0.3) for shape in shapes),
    )


def recurrent_cases():
    add("lstm")
    add("lstm", backward=True, projects=True)
    add("gru", backward=True)
    add("rnn_tanh")
    add("rnn_relu")
