"""Rewrites the uses of a mask that `torch.export` gets wrong.

It fails on `x[mask, indices]`, and bounds `masked_select` by the size before broadcasting.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class MasksAsIndices(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[1], tuple):
            x, indices, *values = args
            if sum(isinstance(index, Tensor | list) for index in indices) > 1:
                args = x, _without_masks(x, indices), *values
        if func in (torch.masked_select, Tensor.masked_select) and len(args) == 2:
            args = torch.broadcast_tensors(*args)
        return func(*args, **(kwargs or {}))


def _without_masks(x: Tensor, indices: tuple[Any, ...]) -> tuple[Any, ...]:
    def is_mask(index: Any) -> bool:
        return isinstance(index, Tensor) and index.dtype == torch.bool and index.dim() > 0

    def width(index: Any) -> int:
        return index.dim() if is_mask(index) else int(index is not None and index is not ...)

    plain, axis = [], 0
    for index in indices:
        if is_mask(index):
            for ours, theirs in zip(index.shape, x.shape[axis:], strict=False):
                torch._check(ours == theirs, lambda: "a mask must have the shape that it indexes")
        plain += index.nonzero().unbind(1) if is_mask(index) else [index]
        axis += x.dim() - sum(map(width, indices)) if index is ... else width(index)
    return tuple(plain)
