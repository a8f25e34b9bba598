"""Removes the quantize and dequantize ops from a block, and records their encodings."""

from collections.abc import Hashable
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import FLOATS, dtype_of
from itc_mlir.ir.interpreter import evaluate
from itc_mlir.support.errors import InputError, UnsupportedError
from itc_mlir.transforms.driver import erase_if_dead, insert_before
from itc_mlir.transforms.handover.encoding import Encoding
from itc_mlir.transforms.handover.form import mark_simplified
from itc_mlir.transforms.handover.grids import dynamic_range_error, encoding_of
from itc_mlir.transforms.values import made_by, parameter_name, readers


class Reading(NamedTuple):
    """One use of a tensor. A layer may read it quantized while a residual add reads it in float."""

    op: Operation
    position: int


Site = SSAValue | Reading


def value_at(site: Site) -> SSAValue:
    return site.op.operands[site.position] if isinstance(site, Reading) else site


def operands_reading(value: SSAValue) -> list[Reading]:
    return [Reading(use.operation, use.index) for use in value.uses]


def strip(block: Block) -> dict[Site, Encoding]:
    """Remove quantize-dequantize pairs and dequantize the weights, and return their encodings.

    A quantize op stays if its integers are used directly, and so does a dequantize of an input.
    """
    encodings, weights = dict[Site, Encoding](), dict[Hashable, SSAValue]()
    for op in list(block.ops):
        _require_float_layer(op)
        if isinstance(op, itc.DynamicQuantizeOp):
            raise dynamic_range_error(op)
        if op.parent is None or not isinstance(op, itc.ScaledOp):
            continue
        encoding = encoding_of(op)
        if _is_round_trip(op):
            encodings |= dict.fromkeys(_sites(op, op.input in encodings), encoding)
            _bypass(op)
        elif weight := _restore_weight(op, weights):
            encodings[weight] = encoding
    return encodings


def remove_quantization(module: ModuleOp) -> None:
    """Unlike `strip`, this takes dynamic ranges too, and leaves no integers behind."""
    for inner in module.walk():
        _require_float_layer(inner)
    scaled = [one for one in module.walk() if isinstance(one, itc.ScaledOp | itc.DynamicQuantizeOp)]
    if stuck := next((one for one in scaled if not _is_removable(one)), None):
        raise UnsupportedError(
            f"{describe(stuck)} cannot be removed: it is fused, or its integers are an input "
            "or are read as such"
        )
    weights = dict[Operation | None, dict[Hashable, SSAValue]]()
    for one in scaled:
        if (function := one.parent_op()) is None:
            continue
        mark_simplified(function)
        if isinstance(one, itc.DequantizeOp):
            _restore_weight(one, weights.setdefault(function, {}))
        else:
            _bypass(one)


def _is_removable(op: itc.ScaledOp | itc.DynamicQuantizeOp) -> bool:
    if isinstance(op.parent_op(), itc.FusedOp):
        return False
    if isinstance(op, itc.DynamicQuantizeOp):
        users = [user for result in op.results for user in readers(result)]
        return all(
            isinstance(user, itc.DequantizeOp) and [*user.operands[:2]] == [*op.results]
            for user in users
        )
    if isinstance(op, itc.QuantizeOp):
        return _is_round_trip(op)
    is_weight = all(itc.constant_value(operand) is not None for operand in op.operands)
    return is_weight or any(
        made_by(op.input, kind) for kind in (itc.QuantizeOp, itc.DynamicQuantizeOp)
    )


def _require_float_layer(op: Operation) -> None:
    is_integer = isinstance(op, itc.WeightedOp) and dtype_of(op.input) not in FLOATS
    if is_integer or isinstance(op, itc.GroupedLinearOp):
        raise InputError(
            f"{describe(op)} is already lowered to integers\n"
            "hint: use the module as itc.quantize leaves it, before lower-quantization"
        )


def _is_round_trip(op: itc.ScaledOp) -> bool:
    """Whether this is a quantize that all of its readers undo."""
    return isinstance(op, itc.QuantizeOp) and all(
        isinstance(reader, itc.DequantizeOp) and _grid(reader) == _grid(op)
        for reader in readers(op.result)
    )


def _bypass(op: itc.ScaledOp | itc.DynamicQuantizeOp) -> None:
    """Let the readers of a round trip read its float input."""
    restoring = list(readers(op.results[0]))
    for reader in restoring:
        reader.results[0].replace_all_uses_with(op.input)
    erase_if_dead(restoring)


def _restore_weight(op: itc.ScaledOp, restored: dict[Hashable, SSAValue]) -> SSAValue | None:
    """Put floats in the place of dequantized constants. Equal ones become one, in `restored`."""
    arrays = [array for one in op.operands if (array := itc.constant_value(one)) is not None]
    if not isinstance(op, itc.DequantizeOp) or len(arrays) < len(op.operands):
        return None
    if (key := (_identity(op.input), _grid(op))) not in restored:
        (floats,) = evaluate(op, arrays)
        name = parameter_name(op.input)
        restored[key] = (itc.ParameterOp(name, floats) if name else itc.constant_op(floats)).result
        insert_before(op, restored[key])
    op.result.replace_all_uses_with(restored[key])
    erase_if_dead([op])
    return restored[key]


def _sites(op: itc.ScaledOp, is_encoded: bool) -> list[Site]:
    if op.input.has_one_use() and not is_encoded:
        return [op.input]
    sites = [site for one in readers(op.result) for site in operands_reading(one.results[0])]
    if any(isinstance(site.op, itc.QuantizeOp) for site in sites):
        raise UnsupportedError(f"what {describe(op)} gives is quantized again for the same reader")
    return [*sites]


def _grid(op: itc.ScaledOp) -> Hashable:
    return _identity(op.scale), _identity(op.zero_point), op.group, op.axis


def _identity(value: SSAValue) -> Hashable:
    if isinstance(value, OpResult) and isinstance(value.op, itc.ConstantOp | itc.ParameterOp):
        return tuple(value.op.properties.values())
    return value
