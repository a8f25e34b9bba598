"""`linalg.transpose`, `broadcast`, `reduce` and `map`, whose results have the types of `outs`."""

from abc import ABC
from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import I64, AffineMapAttr, ArrayAttr, DenseArrayBase, TensorType, i64
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.linalg.ops import YieldOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    SameVariadicOperandSize,
    irdl_op_definition,
    prop_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from itc_mlir.dialects.itc.base import require
from itc_mlir.dialects.structured.nests import (
    StructuredOp,
    iterators_of,
    maps_of,
    parse_operands,
    print_operands,
    rank_of,
)
from itc_mlir.dialects.types import element_of


class _PayloadOp(StructuredOp, ABC):
    AXES: ClassVar[str | None] = "dimensions"
    """The name of the property that lists axes."""
    ONLY_MOVES: ClassVar[bool] = False

    @classmethod
    def of(
        cls,
        inputs: Sequence[SSAValue],
        outputs: Sequence[SSAValue],
        axes: Sequence[int],
        body: Region | None = None,
    ) -> Self:
        if body is None:
            body = Region(Block(arg_types=map(element_of, (*inputs, *outputs))))
            body.block.add_op(YieldOp(body.block.args[0]))
        return cls.build(
            operands=[inputs, outputs],
            result_types=[[x.type for x in outputs if isinstance(x.type, TensorType)]],
            properties={cls.AXES: DenseArrayBase.from_list(i64, axes)} if cls.AXES else {},
            regions=[body],
        )

    def get_iterator_types(self) -> ArrayAttr[IteratorTypeAttr]:
        return iterators_of(self.get_indexing_maps())

    def _axes_besides(self, listed: DenseArrayBase[I64], rank: int) -> list[int]:
        others = [axis for axis in range(rank) if axis not in listed.get_values()]
        require(len(others) + len(listed) == rank, "the dimensions must be distinct axes")
        return others

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        payload, settings = None, {}
        if parser.parse_optional_punctuation("{"):
            payload = parser.ctx.get_op(parser.parse_identifier())
            settings = parser.parse_optional_attr_dict()
            parser.parse_punctuation("}")
        (inputs, outputs), axes = parse_operands(parser), list[int]()
        if cls.AXES:
            parser.parse_keyword(cls.AXES)
            parser.parse_punctuation("=")
            axes = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_integer)
        attributes, body = parser.parse_optional_attr_dict(), None
        if payload:
            body = Region(Block(arg_types=map(element_of, (*inputs, *outputs))))
            *read, total = body.block.args
            operands = [total, *read] if cls is ReduceOp else read
            inner = payload.create(
                operands=operands, result_types=[total.type], properties=settings
            )
            body.block.add_ops([inner, YieldOp(*inner.results)])
        elif not cls.ONLY_MOVES:
            arguments = parser.parse_comma_separated_list(
                parser.Delimiter.PAREN, parser.parse_argument
            )
            body = parser.parse_region(arguments)
            # Before MLIR 22, the body of a map had no argument for its output.
            if cls is MapOp and len(arguments) == len(inputs):
                body.block.insert_arg(element_of(outputs[0]), len(inputs))
        op = cls.of(inputs, outputs, axes, body)
        op.attributes |= attributes
        return op

    def print(self, printer: Printer) -> None:
        print_operands(printer, self)
        if self.AXES:
            printer.print_string(f" {self.AXES} = {[*getattr(self, self.AXES).get_values()]}")
        printer.print_op_attributes(self.attributes)
        if not self.ONLY_MOVES:
            printer.print_string(" (")
            printer.print_list(self.body.block.args, printer.print_block_argument)
            printer.print_string(") ")
            printer.print_region(self.body, print_entry_block_args=False)


@irdl_op_definition
class TransposeOp(_PayloadOp):
    name = "linalg.transpose"
    AXES: ClassVar = "permutation"
    ONLY_MOVES: ClassVar = True
    permutation = prop_def(DenseArrayBase[I64])
    irdl_options = (SameVariadicOperandSize(),)

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        order = self.permutation.get_values()
        axes = range(len(order))
        require(sorted(order) == [*axes], f"{[*order]} does not permute the axes")
        return maps_of(len(order), [order.index(axis) for axis in axes], axes)


@irdl_op_definition
class BroadcastOp(_PayloadOp):
    name = "linalg.broadcast"
    ONLY_MOVES: ClassVar = True
    dimensions = prop_def(DenseArrayBase[I64])
    irdl_options = (SameVariadicOperandSize(),)

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        rank = rank_of(self.outputs[0])
        return maps_of(rank, self._axes_besides(self.dimensions, rank), range(rank))


@irdl_op_definition
class ReduceOp(_PayloadOp):
    name = "linalg.reduce"
    dimensions = prop_def(DenseArrayBase[I64])
    irdl_options = (SameVariadicOperandSize(),)

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        rank, count = rank_of(self.inputs[0]), len(self.inputs)
        kept = self._axes_besides(self.dimensions, rank)
        return maps_of(rank, *[range(rank)] * count, *[kept] * count)


@irdl_op_definition
class MapOp(_PayloadOp):
    name = "linalg.map"
    AXES: ClassVar = None
    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        rank = rank_of(self.outputs[0])
        return maps_of(rank, *[range(rank)] * len(self.operands))
