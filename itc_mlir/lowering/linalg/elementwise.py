"""Elementwise ops, alone and as an epilogue."""

from xdsl.ir import SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import shape_of
from itc_mlir.lowering.linalg.bodies import Body, Elements, Tensor
from itc_mlir.lowering.linalg.builder import Lowered, TensorBuilder, lowering
from itc_mlir.lowering.scalar import Element, apply_elementwise


@lowering.register
def elementwise(op: itc.ElementwiseOp, b: TensorBuilder, *operands: Tensor) -> Elements:
    return Elements(
        shape_of(op.results[0]),
        lambda body: apply_elementwise(body, op, [body.read(operand) for operand in operands]),
    )


@lowering.register
def _fused(op: itc.FusedOp, b: TensorBuilder, *inputs: Tensor) -> Lowered:
    outside = dict(zip(itc.inputs_of(op), inputs, strict=True))
    producer, *epilogue = op.members
    produced = lowering(producer, b, *(outside[operand] for operand in producer.operands))
    assert not isinstance(produced, tuple)
    if not epilogue:
        return produced

    def element(body: Body) -> Element:
        last = produced.at(body) if isinstance(produced, Elements) else body.read(produced)
        inside: dict[SSAValue, Element] = {producer.results[0]: last}
        for member in epilogue:
            operands = [
                inside[x] if x in inside else body.read(outside[x]) for x in member.operands
            ]
            last = inside[member.results[0]] = apply_elementwise(body, member, operands)
        return last

    return Elements(shape_of(op.result), element)
