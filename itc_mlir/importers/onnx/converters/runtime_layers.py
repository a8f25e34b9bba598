"""The norms, activations and layers that ONNX Runtime's optimizer fuses."""

from collections.abc import Sequence
from typing import Any

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import I32
from itc_mlir.importers.graph import maths
from itc_mlir.importers.graph.indexing import checked
from itc_mlir.importers.graph.norms import normalized_groups, normalized_rows
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.onnx.converters import layers, windows
from itc_mlir.importers.onnx.registry import MICROSOFT, Node, converts
from itc_mlir.importers.onnx.shapes import broadcast_together, with_shape

_EPSILON = 1e-12


def _plus(x: Value, other: Value | None) -> Value:
    return Value.__add__(*broadcast_together(x, other)) if other else x


@converts("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_norm(
    node: Node, x: Value, skip: Value, gain: Value, *rest: Value | None, epsilon: float = _EPSILON
) -> list[Any]:
    refuse_if(any(node.outputs[1:3]), "it gives its statistics, which only training reads")
    is_rms = "Simplified" in node.op
    shift, bias, *_ = *[None] * is_rms, *rest, None, None
    total = _plus(_plus(x, bias), skip)
    norm = itc.RmsNormOp if is_rms else itc.LayerNormOp
    return [normalized_rows(total, norm, 1, gain, shift, epsilon), None, None, total]


@converts("EmbedLayerNormalization", MICROSOFT)
def embed_norm(
    node: Node,
    ids: Value,
    kinds: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    gain: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = _EPSILON,
    _mask_index_type: int = 0,
) -> list[Value]:
    def rows(table: Value, numbers: Value) -> Value:
        return table.gather(checked(numbers, table.shape[0]), 0)

    total = _plus(rows(words, ids), rows(places, positions or ids.positions(1)))
    total = _plus(total, kinds and segments and rows(segments, kinds))
    flags = with_shape(mask, ids.shape).eq(1) if mask else ids.like(0).broadcast(ids.shape)
    lengths = flags.cast(I32).reduce("sum", [1]).flatten().cast(I32)
    return [normalized_rows(total, itc.LayerNormOp, 1, gain, shift, epsilon), lengths, total]


@converts("BiasGelu FastGelu", MICROSOFT)
def bias_gelu(node: Node, x: Value, bias: Value | None = None) -> Value:
    return _plus(x, bias).apply(itc.GeluOp, tanh=node.op == "FastGelu")


@converts("QuickGelu", MICROSOFT)
def quick_gelu(node: Node, x: Value, *, alpha: float = 1.702) -> Value:
    return x.apply(itc.SiluOp) if alpha == 1 else x * (x * alpha).apply(itc.SigmoidOp)


@converts("BiasSplitGelu", MICROSOFT)
def bias_split_gelu(node: Node, x: Value, bias: Value) -> Value:
    total, half = _plus(x, bias), bias.size // 2
    return total.narrow(-1, 0, half) * total.narrow(-1, half, half).apply(itc.GeluOp)


@converts("BiasAdd", MICROSOFT)
def bias_add(node: Node, x: Value, bias: Value, skip: Value) -> Value:
    return _plus(_plus(x, bias), skip)


@converts("GroupNorm", MICROSOFT)
def group_norm(
    node: Node,
    x: Value,
    gain: Value,
    shift: Value,
    *,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    channels_last: int = 1,
) -> Value:
    axis = -1 if channels_last else 1
    y = normalized_groups(x.move_axis(axis, 1), groups, gain, shift, epsilon).move_axis(1, axis)
    return y.apply(itc.SiluOp) if activation else y


def _activated(x: Value, name: str, numbers: Sequence[float]) -> Value:
    match name, numbers:
        case "Relu" | "Sigmoid" | "Tanh", _:
            return x.apply(getattr(itc, f"{name}Op"))
        case "LeakyRelu", [slope, *_]:
            return maths.leaky_relu(x, slope)
        case "Clip", [low, high]:
            return maths.clamp(x, low, high)
        case "HardSigmoid", [gain, offset]:
            return maths.clamp(x * gain + offset, 0, 1)
    refuse_if(name, f"its activation {name} is not supported")
    return x


@converts("FusedConv", MICROSOFT)
def fused_conv(
    node: Node,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    auto_pad: str = "NOTSET",
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    _kernel_shape: Sequence[int] = (),
) -> Value:
    window = windows.conv_window(x, weight, auto_pad, strides, dilations, pads)
    y = _plus(windows.convolved(x, weight, bias, window, group), residual)
    return _activated(y, activation, activation_params)


@converts("FusedGemm", MICROSOFT)
def fused_gemm(
    node: Node,
    *operands: Value,
    alpha: float = 1,
    beta: float = 1,
    transa: int = 0,
    transb: int = 0,
    activation: str = "",
    activation_alpha: float = 0,
    activation_beta: float = 0,
) -> Value:
    y = layers.gemm(node, *operands, alpha=alpha, beta=beta, transa=transa, transb=transb)
    return _activated(y, activation, [activation_alpha, activation_beta])


@converts("FusedMatMul", MICROSOFT)
def fused_matmul(
    node: Node,
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transa: int = 0,
    transb: int = 0,
    transbatcha: int = 0,
    transbatchb: int = 0,
) -> Value:
    def arranged(x: Value, turns: int, turns_batch: int) -> Value:
        x = x.move_axis(0, -2) if turns_batch else x
        return x.move_axis(-1, -2) if turns and x.rank > 1 else x

    y = layers.matmul(node, arranged(a, transa, transbatcha), arranged(b, transb, transbatchb))
    return y if alpha == 1 else y * alpha
