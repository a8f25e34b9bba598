"""What all structured ops share: loops, indexing maps, and the syntax of `ins` and `outs`."""

from collections.abc import Sequence

from xdsl.dialects.builtin import AffineMapAttr, ArrayAttr, ShapedType
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation as StructuredOp
from xdsl.dialects.linalg.attrs import IteratorType, IteratorTypeAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineDimExpr,
    AffineExpr,
    AffineMap,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import Shape, shape_of
from itc_mlir.support.errors import FormatError

_LINEAR = (AffineBinaryOpKind.Add, AffineBinaryOpKind.Mul)


def loop_extents(op: StructuredOp) -> Shape:
    found = {
        subscript.position: extent
        for operand, map_ in zip(op.operands, op.get_indexing_maps(), strict=True)
        if map_.data.results
        for subscript, extent in zip(map_.data.results, shape_of(operand), strict=True)
        if isinstance(subscript, AffineDimExpr)
    }
    if len(found) != len(op.get_iterator_types()) or len(op.results) != len(op.outputs):
        raise FormatError(f"{describe(op)} needs tensors that give the extent of every loop")
    return tuple(found[loop] for loop in range(len(found)))


def reduced_loops(op: StructuredOp) -> tuple[int, ...]:
    kinds = enumerate(op.get_iterator_types())
    return tuple(loop for loop, kind in kinds if kind.data != IteratorType.PARALLEL)


def linear_terms(map_: AffineMap) -> list[tuple[int, list[int]]] | None:
    """Each subscript's constant term and its factor of each loop, or None if one is not linear."""
    parts = (part for subscript in map_.results for part in subscript.dfs())
    if any(isinstance(part, AffineBinaryOpExpr) and part.kind not in _LINEAR for part in parts):
        return None
    loops = range(map_.num_dims)
    origin = [subscript.eval([0] * len(loops), []) for subscript in map_.results]
    return [
        (first, [subscript.eval([int(n == loop) for n in loops], []) - first for loop in loops])
        for subscript, first in zip(map_.results, origin, strict=True)
    ]


def iterators_of(maps: ArrayAttr[AffineMapAttr]) -> ArrayAttr[IteratorTypeAttr]:
    """A named op reduces over the loops that its result does not use."""
    result = maps.data[-1].data
    return ArrayAttr(
        IteratorTypeAttr.parallel()
        if AffineExpr.dimension(loop) in result.results
        else IteratorTypeAttr.reduction()
        for loop in range(result.num_dims)
    )


def maps_of(loops: int, *rows: Sequence[int | AffineExpr]) -> ArrayAttr[AffineMapAttr]:
    """An integer in a row stands for that loop."""
    subscripts = (
        tuple(AffineExpr.dimension(x) if isinstance(x, int) else x for x in row) for row in rows
    )
    return ArrayAttr(AffineMapAttr(AffineMap(loops, 0, row)) for row in subscripts)


def rank_of(value: SSAValue) -> int:
    return value.type.get_num_dims() if isinstance(value.type, ShapedType) else 0


def element_of(value: SSAValue) -> Attribute:
    return getattr(value.type, "element_type", value.type)


def parse_operands(parser: Parser) -> tuple[Sequence[SSAValue], Sequence[SSAValue]]:
    def group(keyword: str) -> Sequence[SSAValue]:
        if not parser.parse_optional_keyword(keyword):
            return ()
        start, bare = parser.pos, parser.Delimiter.NONE
        with parser.in_parens():
            names = parser.parse_comma_separated_list(bare, parser.parse_unresolved_operand)
            parser.parse_punctuation(":")
            types = parser.parse_comma_separated_list(bare, parser.parse_type)
        return parser.resolve_operands(names, types, start)

    inputs, outputs = group("ins"), group("outs")
    if not outputs:
        parser.raise_error("expected outs(...)")
    return inputs, outputs


def print_operands(printer: Printer, op: StructuredOp) -> None:
    for keyword, values in (("ins", op.inputs), ("outs", op.outputs)):
        if values:
            printer.print_string(f" {keyword}(")
            printer.print_list(values, printer.print_ssa_value)
            printer.print_string(" : ")
            printer.print_list(values.types, printer.print_attribute)
            printer.print_string(")")
