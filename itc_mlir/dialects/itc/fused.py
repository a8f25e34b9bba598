"""The op that represents all fusion."""

from collections.abc import Sequence

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.traits import HasParent, IsTerminator, Pure

from itc_mlir.dialects.itc.base import ItcOp, require
from itc_mlir.dialects.itc.elementwise import ElementwiseOp
from itc_mlir.dialects.types import shape_of


@irdl_op_definition
class FusedOp(ItcOp):
    """A producer and its epilogue of elementwise ops, which run as one loop nest.

    The producer is any op with one result, and every epilogue op has that result's shape. Ops in
    the region use outer values directly, and only the yielded value is written to memory.
    """

    name = "itc.fused"
    result = result_def(TensorType)
    body = region_def("single_block")
    assembly_format = "$body attr-dict `:` type($result)"

    def __init__(self, ops: Sequence[Operation]) -> None:
        """Move the detached `ops` into the region, and yield the result of the last one."""
        (result,) = ops[-1].results
        body = Region(Block([*ops, YieldOp(result)]))
        IRDLOperation.__init__(self, result_types=[result.type], regions=[body])

    @property
    def members(self) -> list[Operation]:
        """The producer and the epilogue."""
        return list(self.body.ops)[:-1]

    @property
    def producer(self) -> Operation:
        return self.members[0]

    @property
    def epilogue(self) -> list[Operation]:
        return self.members[1:]

    def shape_rule(self) -> TensorType:
        last = self.body.block.last_op
        require(isinstance(last, YieldOp) and self.members, "expected a producer and an itc.yield")
        require(not self.body.block.args, "the body takes no arguments")
        producer = self.producer
        require(
            isinstance(producer, ItcOp) and len(producer.results) == 1 and not producer.regions,
            f"{producer.name} cannot be a producer",
        )
        for op in self.epilogue:
            require(isinstance(op, ElementwiseOp) and op.fusable, f"{op.name} is not elementwise")
            require(
                shape_of(op.results[0]) == shape_of(producer.results[0]),
                f"{op.name} does not have the producer's shape",
            )
        result = self.members[-1].results[0]
        require(last and last.operands[0] is result, "the last op's result must be yielded")
        assert isinstance(result.type, TensorType)
        return result.type


@irdl_op_definition
class YieldOp(IRDLOperation):
    """Ends an `itc.fused`, giving its result."""

    name = "itc.yield"
    value = operand_def(TensorType)
    traits = traits_def(IsTerminator(), HasParent(FusedOp), Pure())
    assembly_format = "$value attr-dict `:` type($value)"

    def __init__(self, value: SSAValue) -> None:
        super().__init__(operands=[value])


def inputs_of(op: Operation) -> list[SSAValue]:
    """The distinct values that `op` and the ops inside it read from outside."""
    inside = set(op.walk())
    read = (operand for inner in op.walk() for operand in inner.operands)
    return list(dict.fromkeys(value for value in read if _defining_op(value) not in inside))


def _defining_op(value: SSAValue) -> Operation | None:
    return value.owner.parent_op() if isinstance(value.owner, Block) else value.owner
