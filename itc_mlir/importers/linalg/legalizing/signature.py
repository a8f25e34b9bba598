"""The types that a function may use, and its scalar arguments and results."""

from xdsl.dialects import tensor
from xdsl.dialects.builtin import (
    AnyFloat,
    IndexType,
    IntegerType,
    NoneAttr,
    TensorType,
    UnrealizedConversionCastOp,
)
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute
from xdsl.rewriter import InsertPoint

from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.structured import StructuredOp
from itc_mlir.dialects.types import FLOATS, dims_of, element_of, element_type
from itc_mlir.dialects.varying import defined_by
from itc_mlir.importers.linalg.legalizing.editing import before, code_at, retype
from itc_mlir.support.errors import UnsupportedError

_WIDEST = 64


def require_known_types(function: FuncOp) -> None:
    if len(function.body.blocks) > 1:
        hint = "lift its branches with mlir-opt --lift-cf-to-scf"
        raise UnsupportedError(f"{describe(function)} has several blocks: {hint}")
    for op in function.walk():
        if isinstance(op, CallOp):
            raise UnsupportedError(f"{describe(op)}: its callee is recursive, or has no body")
        if isinstance(op, StructuredOp) and any(
            isinstance(x, StructuredOp) for x in op.body.walk()
        ):
            raise UnsupportedError(f"{describe(op)} has another loop nest in its body")
        if isinstance(op, UnrealizedConversionCastOp) and not _changes_only_signs(op):
            raise UnsupportedError(f"{describe(op)} may only change the signedness of integers")
        for value in defined_by(op):
            if not _is_known(value.type):
                raise UnsupportedError(f"{describe(op)}: the type {value.type} is not supported")


def _changes_only_signs(op: UnrealizedConversionCastOp) -> bool:
    """4-bit integers are held in bytes."""
    elements = [*map(element_of, (*op.inputs, *op.outputs))]
    widths = {max(8, x.bitwidth) if isinstance(x, IntegerType) else x for x in elements}
    return len(op.inputs) == len(op.outputs) == len(widths) == 1


def _is_known(type_: Attribute) -> bool:
    if isinstance(type_, TensorType) and (dims_of(type_) or type_.encoding == NoneAttr()):
        type_ = element_of(type_)
    if isinstance(type_, AnyFloat):
        return type_ in map(element_type, FLOATS)
    return type_ == IndexType() or (
        isinstance(type_, IntegerType) and 0 < type_.bitwidth <= _WIDEST
    )


def box_scalars(function: FuncOp) -> None:
    """A caller gives and gets each scalar as a tensor without axes."""
    block = function.body.block
    for argument in block.args:
        if not isinstance(scalar := argument.type, TensorType):
            retype(argument, TensorType(scalar, []))
            with code_at(InsertPoint.at_start(block), function) as code:
                element = code.add(op := tensor.ExtractOp(argument, [], scalar))
            argument.replace_uses_with_if(element, lambda use, op=op: use.operation is not op)
    *_, last = block.ops
    for position, result in enumerate(last.operands):
        if not isinstance(result.type, TensorType):
            with before(last) as code:
                boxed = tensor.FromElementsOp(result, result_type=TensorType(result.type, []))
                last.operands[position] = code.add(boxed)
    function.update_function_type()
