"""Random ops. They draw other numbers than ONNX Runtime does, from the same distributions."""

from collections.abc import Sequence

import numpy as np

from itc_mlir.dialects.types import F32, I32, I64
from itc_mlir.importers.graph import maths, noise
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.onnx.registry import Node, converts, dtype_for


def _seed(node: Node, own: float | None) -> Value:
    """Nodes that state one seed draw the same numbers, and any others are independent."""
    node.session.draws += 1
    number = node.session.draws << 32 if own is None else int(np.float32(own).view(np.uint32))
    return noise.derived_seed(node.session.seed, number)


@converts("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def random(
    node: Node,
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    seed: float | None = None,
    mean: float = 0,
    scale: float = 1,
    low: float = 0,
    high: float = 1,
) -> Value:
    draw = noise.normal if "Normal" in node.op else noise.uniform
    numbers = draw(_seed(node, seed), like.shape if like else tuple(shape))
    numbers = numbers * (scale * (high - low)) + (mean + low)
    return numbers.cast(dtype_for(dtype) if dtype else like.dtype if like else F32)


@converts("Bernoulli")
def bernoulli(node: Node, shares: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    is_hit = shares > noise.uniform(_seed(node, seed), shares.shape)
    return is_hit.cast(dtype_for(dtype) if dtype else shares.dtype)


@converts("Multinomial")
def multinomial(
    node: Node, logits: Value, *, sample_size: int, dtype: int = 0, seed: float | None = None
) -> Value:
    batch, classes = logits.shape
    ends = maths.exp(logits - logits.reduce("max", [1])).scan("sum", 1).reshape([batch, 1, classes])
    draws = ends.narrow(2, classes - 1, 1) * noise.uniform(
        _seed(node, seed), (batch, sample_size, 1)
    )
    picks = (ends < draws).cast(I64).reduce("sum", [2]).reshape([batch, sample_size])
    return picks.cast(dtype_for(dtype) if dtype else I32)
