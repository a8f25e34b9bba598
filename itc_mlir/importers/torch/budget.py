"""Stops a symbolic trace whose sizes grow so intricate that sympy would run for minutes."""

import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from itc_mlir.support.errors import UnsupportedError

_MOST_NODES = 32
"""In the expression of one size. Chains of strided convolutions take under 25. Padding to a
multiple of a window passes this at once, and the time for each op then doubles every few ops."""
_SECONDS, _SECONDS_PER_OP = 15, 0.02
"""Of this thread's own time, for what the nodes do not foretell."""


class OverBudget(UnsupportedError):
    pass


class Budget(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._deadline = time.thread_time() + _SECONDS

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self._deadline += _SECONDS_PER_OP
            sizes = (size.node.expr for size in result.shape if isinstance(size, torch.SymInt))
            if (
                max(map(_nodes, sizes), default=0) > _MOST_NODES
                or time.thread_time() > self._deadline
            ):
                raise OverBudget("tracing it for every size would take too long")
        return result


@lru_cache(maxsize=4096)
def _nodes(expression: Any) -> int:
    return 1 + sum(map(_nodes, expression.args))
