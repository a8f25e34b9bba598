"""Writes a plan into a float module, as quantize and dequantize ops around float layers.

    %x = dequantize(quantize((%input - shift) / scale))
    %w = dequantize(integer weight)
    conv %x, %w, corrected bias

A bfloat16 layer gets a cast of its input and a rounded weight instead.
Every tensor of the float model keeps its meaning, and every weight its name.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby

import numpy as np
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Operation, OpResult, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BF16, F32, I8, Array, shape_of
from itc_mlir.support.remarking import is_listening
from itc_mlir.transforms.driver import insert_before, remark_on, remove_dead_ops
from itc_mlir.transforms.quantization.equalization import Equalization
from itc_mlir.transforms.quantization.layers import Layer, find_layers, why_not_quantizable
from itc_mlir.transforms.quantization.plan import (
    Bfloat16Plan,
    DynamicRange,
    FloatPlan,
    InputPlan,
    LayerPlan,
    Plan,
    StaticRange,
)
from itc_mlir.transforms.quantization.ranges import UNSIGNED
from itc_mlir.transforms.values import parameter_name, readers

TENSOR_NAME = "itc.name"
"""The attribute of a quantize op that names its tensor, as the calibration file does."""
SYMMETRIC = "itc.symmetric"
"""Marks an unsigned grid whose zero point has to be in the middle, and is not there by chance."""

_LEAST_DYNAMIC_SCALE = 1e-18
_CONTENT_WITH_INTEGERS = itc.ElementwiseOp | itc.PoolOp | itc.ConcatOp | itc.ReduceOp


def annotate(module: ModuleOp, plan: Plan) -> None:
    """The plan may come from the same model at other input shapes."""
    if is_listening():
        _explain_float_layers(module, plan)
    reading = defaultdict[tuple[SSAValue, InputPlan], list[itc.WeightedOp]](list)
    rounded = dict[SSAValue, SSAValue]()
    for layer, planned in _planned_layers(module, plan):
        if isinstance(planned, Bfloat16Plan):
            _round_to_bf16(layer, planned.input_name, rounded)
            continue
        for op in layer.ops:
            reading[op.input, planned.input].append(op)
        _set_weights(layer, partial(_dequantized, planned), planned.bias)
    encodings = Counter(value for value, _ in reading)
    for (value, input), ops in reading.items():
        _quantize_input(value, input, ops, is_only=encodings[value] == 1)
    remove_dead_ops(module)


def _round_to_bf16(layer: Layer, input_name: str, rounded: dict[SSAValue, SSAValue]) -> None:
    """Layers that read one tensor share its cast. Its other readers keep all its digits."""
    _set_weights(layer, partial(_constant, layer.weight.astype(BF16, copy=False)), layer.bias)
    for op in layer.ops:
        if (value := op.input) not in rounded:
            rounded[value] = (cast := itc.CastOp(value, BF16)).result
            cast.attributes[TENSOR_NAME] = StringAttr(input_name)
            _place(cast.result, op_after(value), value.op if isinstance(value, OpResult) else op)
        op.operands[0] = rounded[value]


def _explain_float_layers(module: ModuleOp, plan: Plan) -> None:
    layers = {op: layer for layer in find_layers(module) for op in layer.ops}
    for op in module.walk():
        if isinstance(op, itc.MatmulOp | itc.AttentionOp):
            reason = "it has no constant weight matrix"
        elif isinstance(op, itc.RecurrentOp):
            reason = "recurrent layers are not quantized"
        elif not isinstance(op, itc.WeightedOp):
            continue
        elif (layer := layers.get(op)) is None:
            reason = why_not_quantizable(op) or "its weight is not finite"
        elif layer.name not in plan:
            reason = f"the recipe leaves the layer {layer.name} in float"
        elif isinstance(spared := plan[layer.name], FloatPlan):
            reason = spared.reason
        elif plan[layer.name].fingerprint != layer.fingerprint:
            reason = "its weight depends on the shape of the input"
        else:
            continue
        remark_on(op, f"stays in float: {reason}")


def apply_equalization(module: ModuleOp, plan: Plan) -> None:
    """Only the part of the plan that keeps the model's results, and leaves it in float."""
    for layer, planned in _planned_layers(module, plan):
        if isinstance(planned, Bfloat16Plan):
            continue
        equalization = planned.input.equalization
        weight = equalization.of_filters(layer.filters).reshape(layer.weight.shape)
        bias = equalization.bias_of(layer)
        for op in layer.ops:
            _set_operands(op, [_equalized(op.input, planned.input, op), *op.operands[1:]])
        _set_weights(layer, partial(_constant, weight), bias)
    remove_dead_ops(module)


def _planned_layers(module: ModuleOp, plan: Plan) -> list[tuple[Layer, LayerPlan | Bfloat16Plan]]:
    """A weight that is computed from the input's shape has no plan at another shape."""
    return [
        (layer, planned)
        for layer in find_layers(module)
        if (planned := plan.get(layer.name)) and planned.fingerprint == layer.fingerprint
        if not isinstance(planned, FloatPlan)
    ]


def _set_weights(layer: Layer, weight: Callable[[str], SSAValue], bias: Array | None) -> None:
    """`weight` builds the new one from its name, once for each function."""
    first = layer.ops[0]
    # A weight that stays in float for another reader, such as an embedding, leaves it the name.
    is_own = all(isinstance(reader, itc.WeightedOp) for reader in readers(first.weight))
    name = (is_own and parameter_name(first.weight)) or f"{layer.name}.weight"
    bias_name = parameter_name(first.bias) or f"{layer.name}.bias"
    for _, ops in groupby(layer.ops, Operation.parent_block):
        constants = [weight(name), *([] if bias is None else [_constant(bias, bias_name)])]
        for op in ops:
            _set_operands(op, [op.input, *constants])


def _dequantized(planned: LayerPlan, name: str) -> SSAValue:
    grid, weight = planned.grid, planned.weight
    shape = (*grid.scale.shape, *[1] * (weight.ndim - 2)) if grid.scale.size > 1 else ()
    zero_point = grid.zero_point.reshape(shape) if grid.zero_point.ndim else grid.zero_point
    return itc.DequantizeOp(
        itc.ParameterOp(name, weight).result,
        _constant(grid.scale.reshape(shape), f"{name}_scale"),
        _constant(zero_point, f"{name}_zero_point"),
        *((grid.span, 1) if grid.span < weight[0].size else ()),
    ).result


def _constant(array: Array, name: str) -> SSAValue:
    return itc.constant_op(array, name).result


def _set_operands(op: itc.WeightedOp, operands: list[SSAValue]) -> None:
    for operand in operands:
        _place(operand, op, op)
    op.operands = operands


def _place(value: SSAValue, anchor: Operation, origin: Operation) -> None:
    for new in insert_before(anchor, value):
        if new.operands:
            new.location = origin.location


def _quantize_input(
    value: SSAValue, input: InputPlan, ops: list[itc.WeightedOp], is_only: bool
) -> None:
    others = [use for use in value.uses if use.operation not in ops]
    equalized = _equalized(value, input, ops[0])
    restored = _round_trip(equalized, input, ops[0])
    anchor, origin = op_after(value), value.op if isinstance(value, OpResult) else ops[0]
    _place(restored, anchor, origin)
    for op in ops:
        op.operands[0] = restored
    if (
        is_only
        and others
        and _keeps_only_integers(value, input, ops[0], (use.operation for use in others))
    ):
        original = _unequalized(restored, input, ops[0])
        for use in others:
            use.operation.operands[use.index] = original
        _place(original, anchor, others[0].operation)


def op_after(value: SSAValue) -> Operation:
    owner = value.owner
    following = owner.next_op if isinstance(owner, Operation) else owner.first_op
    assert following is not None
    return following


def _keeps_only_integers(
    value: SSAValue, input: InputPlan, op: itc.WeightedOp, others: Iterable[Operation]
) -> bool:
    """Whether residuals read the quantized tensor too, so that no float copy reaches memory.

    Images are large, so there it pays. A transformer's residual stream is small, and sensitive.
    """
    static_image = isinstance(input.range, StaticRange) and isinstance(op, itc.ConvOp)
    content = all(isinstance(other, _CONTENT_WITH_INTEGERS) for other in others)
    return static_image and content and isinstance(value, OpResult)


def _per_channel(array: Array, input: InputPlan, role: str, op: itc.WeightedOp) -> SSAValue:
    space = len(shape_of(op.input)) - 2 if isinstance(op, itc.ConvOp) else 0
    return _constant(array.reshape(-1, *[1] * space), f"{input.name}_{role}")


def _equalized(value: SSAValue, input: InputPlan, op: itc.WeightedOp) -> SSAValue:
    scale, shift = _parts(input.equalization)
    if (rotation := input.equalization.rotation) > 1:
        gain = _constant(1 / input.equalization.scale, f"{input.name}_gain")
        return _named(itc.HadamardOp(value, gain, rotation, _channels(op)), input, "rotated")
    if shift is not None:
        value = _named(
            itc.AddOp(value, _per_channel(-shift, input, "offset", op)), input, "shifted"
        )
    if scale is not None:
        value = _named(
            itc.MulOp(value, _per_channel(1 / scale, input, "gain", op)), input, "scaled"
        )
    return value


def _unequalized(value: SSAValue, input: InputPlan, op: itc.WeightedOp) -> SSAValue:
    scale, shift = _parts(input.equalization)
    if scale is not None:
        gain = _per_channel(scale, input, "inverse_gain", op)
        value = _named(itc.MulOp(value, gain), input, "unscaled")
    if shift is not None:
        offset = _per_channel(shift, input, "inverse_offset", op)
        value = _named(itc.AddOp(value, offset), input, "unshifted")
    return value


def _channels(op: itc.WeightedOp) -> int | None:
    return 1 if isinstance(op, itc.ConvOp) else None


def _named(op: itc.BinaryOp | itc.HadamardOp, input: InputPlan, state: str) -> SSAValue:
    """Exports name the model's own tensors by counting ops, and must not count these."""
    op.attributes[TENSOR_NAME] = StringAttr(f"{input.name}_{state}")
    return op.result


def _parts(equalization: Equalization) -> tuple[Array | None, Array | None]:
    scale, shift = equalization.scale, equalization.shift
    return scale if (scale != 1).any() else None, shift if shift.any() else None


def _round_trip(value: SSAValue, input: InputPlan, op: itc.WeightedOp) -> SSAValue:
    range_ = input.range
    if isinstance(range_, StaticRange):
        encoding = [itc.ConstantOp(array).result for array in (range_.scale, range_.zero_point)]
    elif range_.group is None:
        encoding = _dynamic_encoding(value, range_, op)
    else:
        dynamic = itc.DynamicQuantizeOp(value, range_.group, _channels(op))
        dynamic.attributes[TENSOR_NAME] = StringAttr(input.name)
        zero = itc.ConstantOp(np.zeros((), I8)).result
        return itc.DequantizeOp(
            dynamic.values, dynamic.scales, zero, range_.group, dynamic.along
        ).result
    quantize = itc.QuantizeOp(value, encoding[0], encoding[1])
    quantize.attributes[TENSOR_NAME] = StringAttr(input.name)
    if isinstance(range_, StaticRange) and range_.symmetric:
        quantize.attributes[SYMMETRIC] = UnitAttr()
    return itc.DequantizeOp(quantize.result, encoding[0], encoding[1]).result


def _dynamic_encoding(value: SSAValue, range_: DynamicRange, op: itc.WeightedOp) -> list[SSAValue]:
    """A scale for each row, pixel or image, from its largest magnitude."""
    rank, bits = len(shape_of(value)), range_.bits
    axes = range(1, rank) if range_.per_image else [_channels(op) or rank - 1]
    zero_point = 2 ** (bits - 1) if range_.signed else 0
    peak = itc.ReduceOp("max", itc.AbsOp(value).result, axes).result
    step, least = (
        itc.ConstantOp(np.array(number, F32)).result
        for number in (1 / (2**bits - 1 - zero_point), _LEAST_DYNAMIC_SCALE)
    )
    scale = itc.MaximumOp(itc.MulOp(peak, step).result, least).result
    return [scale, itc.ConstantOp(np.array(zero_point, UNSIGNED[bits])).result]
