"""Batch, layer, RMS, group and instance norms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from itc_mlir.dialects import itc
from itc_mlir.importers.graph.norms import (
    as_groups,
    as_rows,
    mean_and_variance,
    normalized_groups,
    normalized_rows,
    per_channel_affine,
)
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.torch.converters.registry import Call, converts

Optional = Value | None
_UPDATES_STATISTICS = "it updates its statistics in training mode: call model.eval() first"


def _with_statistics(call: Call, y: Value, rows: Value, eps: float) -> tuple[Value, Value, Value]:
    """The results of a `native_` norm: the output, the mean and the inverse deviation."""
    mean, variance = mean_and_variance(rows, [-1], correction=0)
    shape = call.shapes[1]
    return y, mean.reshape(shape), (variance + eps).apply(itc.RsqrtOp).reshape(shape)


@converts("batch_norm")
def batch_norm(
    call: Call,
    x: Value,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    training: bool,
    _momentum: float,
    eps: float,
    _cudnn: bool = False,
) -> Value:
    if mean is None or variance is None:
        by_channel = x.move_axis(1, 0)
        normalized = as_rows(by_channel, x.rank - 1).apply(itc.LayerNormOp, eps)
        return per_channel_affine(
            normalized.reshape(by_channel.shape).move_axis(0, 1), weight, bias
        )
    refuse_if(training, _UPDATES_STATISTICS)
    weight = weight or x.like(np.ones(mean.shape))
    bias = bias or x.like(np.zeros(mean.shape))
    return x.apply(itc.BatchNormOp, *map(x.like, (mean, variance, weight, bias)), eps)


@converts("native_batch_norm")
def native_batch_norm(call: Call, *args: Any) -> tuple[Value, None, None]:
    return batch_norm(call, *args), None, None


@converts("_native_batch_norm_legit_no_training")
def batch_norm_in_eval_mode(call: Call, *args: Any) -> tuple[Value, None, None]:
    return native_batch_norm(call, *args[:5], False, *args[5:])


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(call: Call, *args: Any) -> tuple[Value, None, None]:
    return native_batch_norm(call, *args[:3], None, None, *args[3:])


@converts("instance_norm")
def instance_norm(
    call: Call,
    x: Value,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    use_input_statistics: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
) -> Value:
    if not use_input_statistics:
        return batch_norm(call, x, weight, bias, mean, variance, False, momentum, eps)
    refuse_if(mean or variance, _UPDATES_STATISTICS)
    return group_norm(call, x, x.shape[1], weight, bias, eps)


@converts("group_norm")
def group_norm(
    call: Call,
    x: Value,
    groups: int,
    weight: Optional,
    bias: Optional,
    eps: float,
    _cudnn: bool = False,
) -> Value:
    return normalized_groups(x, groups, weight, bias, eps)


@converts("native_group_norm")
def native_group_norm(call: Call, x: Value, weight: Optional, bias: Optional, *rest: Any) -> Any:
    *_extents, groups, eps = rest
    y = group_norm(call, x, groups, weight, bias, eps)
    return _with_statistics(call, y, as_groups(x, groups), eps)


@converts("layer_norm")
def layer_norm(
    call: Call,
    x: Value,
    shape: Sequence[int],
    weight: Optional,
    bias: Optional,
    eps: float,
    _cudnn: bool = False,
) -> Value:
    return normalized_rows(x, itc.LayerNormOp, len(shape), weight, bias, eps)


@converts("native_layer_norm")
def native_layer_norm(
    call: Call, x: Value, shape: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> Any:
    y = layer_norm(call, x, shape, weight, bias, eps)
    return _with_statistics(call, y, as_rows(x, len(shape)), eps)


@converts("rms_norm")
def rms_norm(
    call: Call, x: Value, shape: Sequence[int], weight: Optional, eps: float | None
) -> Value:
    if eps is None:
        eps = torch.finfo(torch.promote_types(call.results[0].dtype, torch.float32)).eps
    return normalized_rows(x, itc.RmsNormOp, len(shape), weight, None, eps)
