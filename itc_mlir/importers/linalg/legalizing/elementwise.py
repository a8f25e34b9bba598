"""Ops that work on whole tensors element by element, each as a `linalg.generic`."""

from collections.abc import Sequence

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, IntegerType, TensorType
from xdsl.dialects.builtin import UnrealizedConversionCastOp as SignCast
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import FillOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from itc_mlir.dialects import itc
from itc_mlir.dialects.structured import StructuredOp
from itc_mlir.dialects.structured.functions import converted
from itc_mlir.dialects.types import dims_of, element_of, shape_of
from itc_mlir.dialects.upstream import GenerateOp, TensorBitcastOp, is_math_on_tensors, on_elements
from itc_mlir.importers.linalg.legalizing.editing import before, copied, nest, positions, replace
from itc_mlir.lowering.linalg.bodies import Code
from itc_mlir.support.sizes import is_fixed


def spell_as_nests(function: FuncOp) -> None:
    for op in [*function.walk(reverse=True, region_first=True)]:
        if isinstance(op, arith.ConstantOp | itc.ParameterOp) and shape_of(op.result):
            # A table in the body of a nest would keep that from being vectorized.
            if isinstance(outer := op.parent_op(), StructuredOp):
                op.detach()
                Rewriter.insert_op(op, InsertPoint.before(outer))
        elif isinstance(op, FillOp) and op.inputs[0].type != element_of(op.outputs[0]):
            with before(op) as code:
                type_ = element_of(op.outputs[0])
                op.operands[0] = converted(code.block, op.inputs[0], type_, is_unsigned=False)
        elif is_math_on_tensors(op) or isinstance(
            op, GenerateOp | TensorBitcastOp | tensor.SplatOp
        ):
            with before(op) as code:
                results = [_spelled(code, op, n) for n in range(len(op.results))]
            replace(op, *results)


def _spelled(code: Code, op: Operation, number: int) -> SSAValue:
    type_, last = op.result_types[number], op.operands[-1] if op.operands else None
    if isinstance(op, GenerateOp):
        target, rank = code.add(tensor.EmptyOp(op.sizes, type_)), len(shape_of(type_))
        return nest(
            code, [], target, lambda at, _: copied(at, op.body.block, positions(at, rank))[0]
        )
    if isinstance(op, tensor.SplatOp):
        return code.add(FillOp([op.input], [code.add(tensor.EmptyOp(op.dynamicSizes, type_))]))
    assert last is not None
    if isinstance(op, TensorBitcastOp) and all(map(_holds_integers, (last.type, type_))):
        return code.add(SignCast.get([last], [type_]))

    def element(body: Code, operands: Sequence[SSAValue]) -> SSAValue:
        if isinstance(op, TensorBitcastOp):
            return body.add(arith.BitcastOp(operands[0], element_of(type_)))
        body.block.add_op(scalar := on_elements(op, operands))
        return scalar.results[number]

    sizes = [
        code.add(tensor.DimOp(last, code.as_index(axis)))
        for axis, extent in enumerate(shape_of(type_))
        if extent == DYNAMIC_INDEX or (dims_of(type_) and not is_fixed(extent))
    ]
    return nest(code, op.operands, code.add(tensor.EmptyOp(sizes, type_)), element)


def _holds_integers(type_: Attribute) -> bool:
    return isinstance(type_, TensorType) and isinstance(type_.element_type, IntegerType)
