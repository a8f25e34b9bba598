"""Traces a long recurrent layer as one op. PyTorch would step through it, and so fix its length."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from itc_mlir.importers.graph.recurrent import MOST_UNROLLED_STEPS

_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_FUNCTIONS = {getattr(torch, cell): cell for cell in _CELLS}
_FUNCTIONS |= {getattr(torch.ops.aten, cell).input: cell for cell in _CELLS}

_LIBRARY = torch.library.Library("itc", "FRAGMENT")
_LIBRARY.define(
    "recurrent(str cell, Tensor x, Tensor[] state, Tensor[] weights, bool has_biases, int depth, "
    "float dropout, bool training, bool bidirectional, bool batch_first) -> Tensor[]"
)


def _run(cell: str, x: Tensor, state: Sequence[Tensor], *options: Any) -> list[Tensor]:
    results = getattr(torch, cell)(x, state if cell == "lstm" else state[0], *options)
    return [result.contiguous() for result in results]


def _shapes(cell: str, x: Tensor, state: Sequence[Tensor], *options: Any) -> list[Tensor]:
    weights, _, _, _, _, bidirectional, batch_first = options
    torch._check(x.shape[2] == weights[0].shape[1])
    for part in state:
        torch._check(part.shape[1] == x.shape[0 if batch_first else 1])
    width = state[0].shape[2] * (2 if bidirectional else 1)
    return [x.new_empty((*x.shape[:2], width)), *(part.new_empty(part.shape) for part in state)]


_LIBRARY.impl("recurrent", _run, "CompositeExplicitAutograd")
torch.library.register_fake("itc::recurrent", _shapes, lib=_LIBRARY)


class KeepLoops(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_padded = func in _FUNCTIONS and len(args) == 9 and isinstance(args[3], bool)
        if is_padded and args[0].dtype == torch.float32:
            x, state, *options = args
            steps = x.shape[1 if options[-1] else 0]
            if isinstance(steps, torch.SymInt) or steps > MOST_UNROLLED_STEPS:
                state = [state] if isinstance(state, Tensor) else list(state)
                return tuple(torch.ops.itc.recurrent(_FUNCTIONS[func], x, state, *options))
        return func(*args, **(kwargs or {}))
