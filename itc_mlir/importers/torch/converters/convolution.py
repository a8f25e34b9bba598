"""Convolution, plain and transposed."""

from collections.abc import Sequence

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc import Window
from itc_mlir.importers.graph.convolution import transposed_conv
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value
from itc_mlir.importers.torch.converters.registry import Call, converts, per_axis

Ints = Sequence[int]


@converts("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def conv(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Value:
    window = _window(weight, stride, padding, dilation)
    convolved = x.with_rank(weight.rank).apply(
        itc.ConvOp,
        weight,
        bias,
        stride=window.stride,
        padding=window.pad_before + window.pad_after,
        dilation=window.dilation,
        groups=groups,
    )
    return convolved if x.rank == weight.rank else convolved.reshape(convolved.shape[1:])


@converts("convolution")
def convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    _output_padding: Ints,
    groups: int,
) -> Value:
    if not transposed:
        return conv(call, x, weight, bias, stride, padding, dilation, groups)
    window = _window(weight, stride, padding, dilation)
    return transposed_conv(x, weight, bias, window, groups, call.shape[2:])


def _window(weight: Value, stride: Ints, padding: Ints | str, dilation: Ints) -> Window:
    size = weight.shape[2:]
    strides, dilations = per_axis(stride, len(size)), per_axis(dilation, len(size))
    if isinstance(padding, str):
        refuse_if(padding not in ("same", "valid"), f"padding={padding!r} is unknown")
        totals = [(k - 1) * d * (padding == "same") for k, d in zip(size, dilations, strict=True)]
        before, after = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    else:
        before = after = per_axis(padding, len(size))
    return Window(size, strides, dilations, before, after)
