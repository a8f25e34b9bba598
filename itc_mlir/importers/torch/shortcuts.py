"""Spares a symbolic trace from expanding the commonest ops only to learn that they keep a shape.

That is a third of the time that it takes to trace a convolutional network.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from itc_mlir.importers.torch.private import fast_fake_ops

_ATEN = torch.ops.aten


def _itself(mode: Any, x: Tensor, *_: Any) -> Tensor:
    return x


def _alike(mode: Any, x: Tensor, *_: Any) -> Tensor:
    with mode:
        return torch.empty_like(x)


def _batch_norm(mode: Any, x: Tensor, weight: Any, bias: Any, mean: Tensor, *_: Any) -> Any:
    torch._check(x.shape[1] == mean.shape[0])
    with mode:
        return torch.empty_like(x), x.new_empty(0), x.new_empty(0)


_SHORTCUTS = {
    _ATEN.relu_.default: _itself,
    _ATEN.hardtanh_.default: _itself,
    _ATEN.relu.default: _alike,
    _ATEN.hardtanh.default: _alike,
    _ATEN._native_batch_norm_legit_no_training.default: _batch_norm,
}


@contextmanager
def shape_shortcuts() -> Iterator[None]:
    table = fast_fake_ops()
    added = {op: shortcut for op, shortcut in _SHORTCUTS.items() if op not in table}
    table.update(added)
    try:
        yield
    finally:
        for op in added:
            del table[op]
