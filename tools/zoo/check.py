"""Compile one model of the zoo and compare it with eager PyTorch."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import itc_mlir as itc
from itc_mlir.importers.torch.probes import resized, tensors_of
from itc_mlir.runtime import load
from itc_mlir.support.metrics import sqnr
from tools.zoo.models import Entry, Keywords

LOWEST_SQNR_DB = 80.0
_UNSEEN = ((2, 1, 2), (3, -1, 0), (5, 4, -1))
"""A batch size, and the steps by which each length or side changes."""


@dataclass(frozen=True)
class Outcome:
    weights: str
    compile_seconds: float
    sqnr_db: float
    """Of the worst output, on an input other than the example."""


def check(entry: Entry, small: bool, dynamic: bool = False) -> Outcome:
    """With `dynamic`, the saved model is compared, on three shapes that it has not seen."""
    model, weights = entry.model(small)
    torch.manual_seed(1)
    example, others = entry.draw_inputs(small), [entry.draw_inputs(small)]
    start = time.perf_counter()
    fast = itc.compile(model, (), example, dynamic=dynamic)
    seconds = time.perf_counter() - start
    if dynamic:
        # A small image only grows: any smaller, a deep network's last maps would have size 1.
        changes = [[*map(abs, change)] for change in _UNSEEN] if small else _UNSEEN
        others = [_resized(entry, others[0], *change) for change in changes]
        with tempfile.TemporaryDirectory() as folder:
            fast.save(path := Path(folder, "model.itc"))
            fast = load(path)
    with torch.no_grad():
        pairs = [
            zip(*(tree_leaves(run(**x)) for run in (model, fast)), strict=True) for x in others
        ]
    scores = [sqnr(np.asarray(a), np.asarray(b)) for pair in pairs for a, b in pair]
    # Unlike Python's `min`, this lets a NaN through.
    return Outcome(weights, seconds, float(np.min(scores)))


def check_through_onnx(entry: Entry, small: bool) -> Outcome:
    """The model is exported to ONNX, imported again, and compiled."""
    model, weights = entry.model(small)
    torch.manual_seed(1)
    example, other = entry.draw_inputs(small), entry.draw_inputs(small)
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        itc.export(itc.import_torch(model, (), example), path := Path(folder, "m.onnx"), "onnx")
        fast = itc.compile(itc.import_onnx(path))
    seconds = time.perf_counter() - start
    with torch.no_grad():
        pairs = zip(
            *map(tree_leaves, (model(**other), fast(*tensors_of(((), other))))), strict=True
        )
    return Outcome(weights, seconds, float(np.min([sqnr(a.numpy(), b.numpy()) for a, b in pairs])))


def _resized(entry: Entry, inputs: Keywords, batch: int, *steps: int) -> Keywords:
    def shape(tensor: torch.Tensor) -> list[int]:
        kept, grown = (
            tensor.shape[1 : 2 * (tensor.dim() > 2)],
            tensor.shape[1 + (tensor.dim() > 2) :],
        )
        return [batch, *kept, *(n + entry.step * by for n, by in zip(grown, steps, strict=False))]

    return resized(((), inputs), [*map(shape, tensors_of(((), inputs)))])[1]
