"""Replacing one `itc` op, and the pass that replaces them all."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import arith, func, tensor
from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseIntOrFPElementsAttr,
    DictionaryAttr,
    ModuleOp,
    TensorType,
    UnrealizedConversionCastOp,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from itc_mlir.dialects import itc
from itc_mlir.dialects.calls import inline_calls
from itc_mlir.dialects.control import blocks_within, is_control_flow
from itc_mlir.dialects.itc.constants import dense_array
from itc_mlir.dialects.itc.layout import LAYOUT
from itc_mlir.dialects.module import ELEMENT_TYPE, note_on
from itc_mlir.dialects.origin import describe, merged_location
from itc_mlir.dialects.structured import StructuredOp
from itc_mlir.dialects.types import I64, dtype_of, element_of, shape_of
from itc_mlir.dialects.varying import axes_of, branch_conditions, data_conditions, state_axes
from itc_mlir.ir.interpreter import values_read
from itc_mlir.lowering.linalg.bodies import Tensor
from itc_mlir.lowering.linalg.builder import TensorBuilder, lowering, signless_tensor
from itc_mlir.lowering.scalar.builder import Number
from itc_mlir.support.sizes import Dim, NeedsFixedSize, describe_condition
from itc_mlir.transforms.quantization.integers import LowerQuantization

_SCAFFOLDING = (UnrealizedConversionCastOp, arith.ConstantOp)


@dataclass(frozen=True)
class ConvertItcToLinalg(ModulePass):
    """Lower every `itc` op but `itc.parameter` to linalg on tensors of signless elements."""

    name = "convert-itc-to-linalg"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        inline_calls(op)
        LowerQuantization().apply(ctx, op)
        for function in op.ops:
            if isinstance(function, func.FuncOp) and function.body.blocks:
                _convert_function(function)


def lower_op(op: Operation, portable: bool = False) -> None:
    """Replace one `itc` op in place. Unrealized casts bridge the types that are not signless.

    Scans and scatters become scalar loops, and padding a write into a filled tensor, as suits
    native code. With `portable` they become parallel passes and `tensor.pad`, and products,
    convolutions and pools become named ops, which other tools optimize.
    """
    if isinstance(op, itc.ParameterOp) and op.result.type == _signless(op.result.type):
        return
    _check_before(op, data_conditions(op))
    b = TensorBuilder(portable)
    try:
        lowered = _lower(b, op)
    except NeedsFixedSize as error:
        raise NeedsFixedSize(error.symbols, describe(op)) from None
    results = [
        _converted(b, made.ssa, result.type)
        for made, result in zip(lowered, op.results, strict=True)
    ]
    created = b.take_ops(merged_location([op]) if op.regions else op.location)
    _copy_layout(op, created)
    Rewriter.replace_op(op, created, results)


def _lower(b: TensorBuilder, op: Operation) -> Sequence[Tensor]:
    if all(0 in shape_of(result) for result in op.results):
        return [b.empty(shape_of(result), dtype_of(result)) for result in op.results]
    lowered = lowering(op, b, *(_operand(b, value) for value in values_read(op)))
    return lowered if isinstance(lowered, tuple) else [b.store(lowered)]


def _operand(b: TensorBuilder, value: SSAValue) -> Tensor:
    stored = _converted(b, value, _signless(value.type))
    return Tensor(stored, dtype_of(value), _only_element(value))


def _converted(b: TensorBuilder, value: SSAValue, type_: Attribute) -> SSAValue:
    if value.type == type_:
        return value
    if _before_cast(value).type == type_:
        return _before_cast(value)
    return b.code.add(UnrealizedConversionCastOp.get([value], [type_]))


def _before_cast(value: SSAValue) -> SSAValue:
    return value.owner.inputs[0] if isinstance(value.owner, UnrealizedConversionCastOp) else value


def _only_element(value: SSAValue) -> Number | None:
    """The number in a constant of one element. Bodies hold it, and need not read it."""
    source = _before_cast(value).owner
    if not isinstance(source, itc.ConstantOp | arith.ConstantOp) or {*shape_of(value)} - {1}:
        return None
    if not isinstance(source.value, DenseIntOrFPElementsAttr):
        return None
    return dense_array(source.value).astype(dtype_of(value)).item()


def _copy_layout(original: Operation, created: Sequence[Operation]) -> None:
    layout, rank = original.attributes.get(LAYOUT), len(shape_of(original.results[0]))
    for op in created:
        allocates = isinstance(op, StructuredOp | tensor.EmptyOp)
        if layout is not None and allocates and len(shape_of(op.results[0])) == rank:
            op.attributes[LAYOUT] = layout


def _convert_function(function: func.FuncOp) -> None:
    if function.sym_name.data == "main" and isinstance(module := function.parent_op(), ModuleOp):
        state_axes(function, axes_of(module))
    inputs, outputs = function.function_type.inputs.data, function.function_type.outputs.data
    blocks = list(blocks_within(function.body.block))
    for block in blocks:
        if block.first_op:
            _check_before(block.first_op, branch_conditions(block))
        for argument in block.args:
            _make_signless(argument, InsertPoint.at_start(block))
        for op in list(block.ops):
            if isinstance(op, itc.ItcOp):
                lower_op(op, portable=True)
            elif is_control_flow(op):
                for result in op.results:
                    _make_signless(result, InsertPoint.after(op))
    for block in reversed(blocks):
        for op in reversed(list(block.ops)):
            if op is block.last_op or is_control_flow(op):
                op.operands = [_before_cast(value) for value in op.operands]
            elif isinstance(op, _SCAFFOLDING) and op.results[0].first_use is None:
                Rewriter.erase_op(op)
    function.update_function_type()
    function.arg_attrs = _with_element_types(function.arg_attrs, inputs)
    function.res_attrs = _with_element_types(function.res_attrs, outputs)


def _check_before(op: Operation, margins: Sequence[Dim]) -> None:
    """What a size must satisfy at this point can be read off an `itc` op, but not off linalg."""
    for margin in margins:
        b = TensorBuilder()
        holds = b.map((), lambda body, margin=margin: body.constant(margin, I64) >= 0)
        b.code.require(b.code.extract(holds, []), f"{describe(op)}: {describe_condition(margin)}")
        Rewriter.insert_op(b.take_ops(op.location), InsertPoint.before(op))


def _make_signless(argument: SSAValue, start: InsertPoint) -> None:
    if (real := argument.type) == _signless(real):
        return
    argument = Rewriter.replace_value_with_new_type(argument, _signless(real))
    cast = UnrealizedConversionCastOp.get([argument], [real])
    Rewriter.insert_op(cast, start)
    argument.replace_uses_with_if(cast.results[0], lambda use: use.operation is not cast)


def _with_element_types(
    attributes: ArrayAttr[DictionaryAttr] | None, types: Sequence[Attribute]
) -> ArrayAttr[DictionaryAttr] | None:
    """Note the element types that callers use, where they are not the signless ones."""
    real = [None if type_ == _signless(type_) else element_of(type_) for type_ in types]
    return note_on(attributes, ELEMENT_TYPE, real)


def _signless(type_: Attribute) -> Attribute:
    if not isinstance(type_, TensorType):
        return type_
    return signless_tensor(shape_of(type_), dtype_of(type_))
