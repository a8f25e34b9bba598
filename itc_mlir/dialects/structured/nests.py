"""What all structured ops share: loops, indexing maps, and the syntax of `ins` and `outs`."""

from collections.abc import Sequence

from xdsl.dialects.builtin import AffineMapAttr, ArrayAttr, TensorType
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation as StructuredOp
from xdsl.dialects.linalg.attrs import IteratorType, IteratorTypeAttr
from xdsl.ir import SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineMap,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from itc_mlir.dialects.itc.base import require
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import Shape, element_of, shape_of
from itc_mlir.support.errors import FormatError


def loop_extents(op: StructuredOp) -> Shape:
    return extents_given(op, [*map(shape_of, op.operands)])


def extents_given(op: StructuredOp, shapes: Sequence[Shape]) -> Shape:
    """Where several operands give a loop's extent, it is the last one's."""
    found = {
        subscript.position: extent
        for shape, map_ in zip(shapes, op.get_indexing_maps(), strict=True)
        if map_.data.results
        for subscript, extent in zip(map_.data.results, shape, strict=True)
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
    if any(isinstance(part, AffineBinaryOpExpr) and not _is_linear(part) for part in parts):
        return None
    loops = range(map_.num_dims)
    origin = [subscript.eval([0] * len(loops), []) for subscript in map_.results]
    return [
        (first, [subscript.eval([int(n == loop) for n in loops], []) - first for loop in loops])
        for subscript, first in zip(map_.results, origin, strict=True)
    ]


def _is_linear(part: AffineBinaryOpExpr) -> bool:
    is_scaling = any(isinstance(side, AffineConstantExpr) for side in (part.lhs, part.rhs))
    return part.kind == AffineBinaryOpKind.Add or (
        part.kind == AffineBinaryOpKind.Mul and is_scaling
    )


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
    return len(shape_of(value))


def check_nest(op: StructuredOp) -> None:
    """What xDSL's verifier leaves out: that the body and the results fit the operands."""
    block = op.body.block
    require(not any(x.data.num_symbols for x in op.get_indexing_maps()), "a map has symbols")
    require([*block.arg_types] == [*map(element_of, op.operands)], "its body takes other types")
    yielded = block.last_op.operand_types if block.last_op else ()
    require([*yielded] == [*map(element_of, op.outputs)], "its body yields other types")
    tensors = [x.type for x in op.outputs if isinstance(x.type, TensorType)]
    require([*op.result_types] == tensors, "its results must have the types of outs")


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
