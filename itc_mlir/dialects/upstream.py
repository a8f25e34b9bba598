"""Upstream ops that xDSL does not define, and those that it defines on scalars alone."""

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import IndexType, IntegerType, SymbolRefAttr, TensorType
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import Pure

from itc_mlir.dialects.types import element_of

_CAST = "$input attr-dict `:` type($input) `to` type($result)"


@irdl_op_definition
class RemfOp(arith.FloatingPointLikeBinaryOperation):
    name = "arith.remf"
    traits = traits_def(Pure())


@irdl_op_definition
class IndexCastUIOp(IRDLOperation):
    name = "arith.index_castui"
    input = operand_def(IntegerType | IndexType)
    result = result_def(IntegerType | IndexType)
    traits = traits_def(Pure())
    assembly_format = _CAST


@irdl_op_definition
class TensorBitcastOp(IRDLOperation):
    name = "tensor.bitcast"
    input = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    assembly_format = _CAST


@irdl_op_definition
class GenerateOp(IRDLOperation):
    name = "tensor.generate"
    sizes = var_operand_def(IndexType)
    result = result_def(TensorType)
    body = region_def("single_block")
    assembly_format = "$sizes $body attr-dict `:` type($result)"


@irdl_op_definition
class GlobalLoadOp(IRDLOperation):
    name = "ml_program.global_load"
    global_attr = prop_def(SymbolRefAttr, prop_name="global")
    result = result_def()
    assembly_format = "$global attr-dict `:` type($result)"


DIVISIONS = arith.DivSIOp | arith.DivUIOp | arith.RemSIOp | arith.RemUIOp
MISSING_OPS = (RemfOp, IndexCastUIOp, TensorBitcastOp, GenerateOp, GlobalLoadOp)


def is_scalar_math(op: Operation) -> bool:
    return op.name.startswith(("arith.", "math.")) and bool(op.operands)


def is_math_on_tensors(op: Operation) -> bool:
    return is_scalar_math(op) and any(isinstance(x.type, TensorType) for x in op.operands)


def on_elements(op: Operation, elements: Sequence[SSAValue]) -> Operation:
    """The op that computes one element of each result."""
    types = [*map(element_of, op.results)]
    return op.create(operands=elements, result_types=types, properties=dict(op.properties))
