"""Compile one model of the zoo and compare it with eager PyTorch."""

import time
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_flatten

import itc_mlir as itc
from itc_mlir.metrics import sqnr
from tools.zoo.models import Entry

LOWEST_SQNR_DB = 80.0


@dataclass(frozen=True)
class Outcome:
    weights: str
    compile_seconds: float
    sqnr_db: float
    """Of the worst output, on an input other than the example."""


def check(entry: Entry, small: bool) -> Outcome:
    model, weights = entry.model(small)
    torch.manual_seed(1)
    example, other = entry.draw_inputs(small), entry.draw_inputs(small)
    start = time.perf_counter()
    fast = itc.compile(model, (), example)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        expected, structure = tree_flatten(model(**other))
    got = structure.flatten_up_to(fast(**other))
    scores = [sqnr(a.numpy(), b.numpy()) for a, b in zip(expected, got, strict=True)]
    # Unlike Python's `min`, this lets a NaN through.
    return Outcome(weights, seconds, float(torch.tensor(scores).min()))
