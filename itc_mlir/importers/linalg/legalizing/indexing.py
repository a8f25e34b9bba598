"""Reads at computed places. Each becomes an indexing map if it can, and else a `tensor.extract`."""

from collections.abc import Sequence

from xdsl.dialects import affine, arith, tensor
from xdsl.dialects.builtin import AffineMapAttr, IntegerAttr
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import FillOp, GenericOp, IndexOp
from xdsl.ir import SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap
from xdsl.rewriter import InsertPoint

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.structured import StructuredOp, loop_extents
from itc_mlir.dialects.structured.nests import linear_terms
from itc_mlir.dialects.types import BOOL, Shape, element_of, shape_of
from itc_mlir.importers.linalg.legalizing.editing import (
    before,
    code_at,
    copied,
    empty,
    input_rows,
    nest,
    positions,
    replace,
    sizes_of,
    with_operands,
)
from itc_mlir.importers.linalg.legalizing.expansion import as_element
from itc_mlir.importers.linalg.legalizing.inference import kept_axes
from itc_mlir.lowering.linalg.bodies import Code
from itc_mlir.support.sizes import Dim, lowest
from itc_mlir.transforms.driver import erase_if_dead

Slice = tensor.ExtractSliceOp | tensor.InsertSliceOp


def simplify_indexing(function: FuncOp) -> None:
    for op in [*function.walk(region_first=True)]:
        if isinstance(op, tensor.PadOp):
            _pad_by_elements(op)
        elif isinstance(op, tensor.ExtractSliceOp) and not is_view(op):
            _slice_by_elements(op)
        elif isinstance(op, StructuredOp) and not isinstance(op, FillOp):
            _rewrite_reads(op)


def is_view(op: Slice) -> bool:
    """Whether the sizes alone say where the slice lies."""
    is_placed = all(isinstance(x.owner, itc.ExtentOp) for x in op.offsets)
    return is_placed and min(op.static_strides.get_values(), default=1) > 0


def place_in_whole(code: Code, op: Slice, index: Sequence[SSAValue]) -> list[SSAValue]:
    within = dict(zip(kept_axes(op), index, strict=True))
    rows = sizes_of(op.static_offsets, op.offsets), sizes_of(op.static_strides, op.strides)
    return [
        code.as_index(
            as_element(code, start) + as_element(code, within.get(axis, 0)) * as_element(code, by)
        )
        for axis, (start, by) in enumerate(zip(*rows, strict=True))
    ]


def subscripts(code: Code, map_: AffineMap, index: Sequence[SSAValue]) -> list[SSAValue]:
    maps = (AffineMapAttr(AffineMap(map_.num_dims, 0, (x,))) for x in map_.results)
    return [code.add(affine.ApplyOp(index, one)) for one in maps]


def _slice_by_elements(op: tensor.ExtractSliceOp) -> None:
    shape, type_ = shape_of(op.result), element_of(op.result)

    def element(body: Code, _: Sequence[SSAValue]) -> SSAValue:
        place = place_in_whole(body, op, positions(body, len(shape)))
        return body.add(tensor.ExtractOp(op.source, place, type_))

    with before(op) as code:
        result = nest(code, [], empty(code, shape, type_), element)
    replace(op, result)


def _pad_by_elements(op: tensor.PadOp) -> None:
    """Unless it pads with one value, by widths that follow from the sizes."""
    block, shape, type_ = op.region.block, shape_of(op.result), element_of(op.result)
    *ops, _ = block.ops
    if not any(argument.first_use for argument in block.args):
        for inner in ops:
            op.parent.insert_op_before(block.detach_op(inner), op)  # pyright: ignore[reportOptionalMemberAccess]
        if all(isinstance(x.owner, itc.ExtentOp) for x in op.operands[1:]):
            return
    lows, highs = sizes_of(op.static_low, op.low), sizes_of(op.static_high, op.high)

    def element(body: Code, _: Sequence[SSAValue]) -> SSAValue:
        (fill,) = copied(body, block, index := positions(body, len(shape)))
        if 0 in shape_of(op.source):
            return fill
        inside, place = body.constant(True, BOOL), list[SSAValue]()
        for position, low, extent in zip(index, lows, shape_of(op.source), strict=True):
            at = as_element(body, position) - as_element(body, low)
            inside &= (at >= 0) & (at < extent)
            place.append(body.as_index(body.clamp(at, 0, extent - 1)))
        read = body.add(tensor.ExtractOp(op.source, place, type_))
        return body.add(arith.SelectOp(inside.ssa, read, fill))

    with before(op) as code:
        for low, high, extent, total in zip(lows, highs, shape_of(op.source), shape, strict=True):
            low, high = as_element(code, low), as_element(code, high)
            fits = (low >= 0) & (high >= 0) & code.compare("eq", low + high + extent, total)
            code.require(fits, f"{describe(op)}: its widths do not give its result's shape")
        result = nest(code, [], empty(code, shape, type_), element)
    replace(op, result)


def _rewrite_reads(op: StructuredOp) -> None:
    extents, block = loop_extents(op), op.body.block
    inputs, rows = [*op.inputs], input_rows(op)
    for read in [x for x in block.ops if isinstance(x, tensor.ExtractOp)]:
        pairs = zip(read.indices, shape_of(read.tensor), strict=True)
        row = [x for pair in pairs if (x := _subscript(*pair, extents)) is not None]
        if (
            len(row) == len(read.indices)
            and read.tensor.owner.parent is not block
            and isinstance(op, GenericOp)
        ):  # pyright: ignore[reportAttributeAccessIssue]
            indices = [x.owner for x in read.indices]
            inputs.append(read.tensor)
            rows.append(row)
            replace(read, block.insert_arg(read.result.type, len(inputs) - 1))
            erase_if_dead(indices)  # pyright: ignore[reportArgumentType]
    for position, row in enumerate([*rows]):
        if linear_terms(map_ := AffineMap(len(extents), 0, tuple(row))) is None:
            argument = block.args[position]
            with code_at(InsertPoint.at_start(block), op) as code:
                place = subscripts(code, map_, positions(code, len(extents)))
                element = code.add(tensor.ExtractOp(inputs[position], place, argument.type))
            argument.replace_all_uses_with(element)
            # The operand may have been the only one to give a loop's extent.
            with before(op) as code:
                loops = [x for x in row if isinstance(x, AffineDimExpr)]
                sizes = tuple(extents[x.position] for x in loops)
                inputs[position], rows[position] = empty(code, sizes, argument.type), loops
    if inputs != [*op.inputs]:
        with_operands(op, inputs, rows)


def _subscript(index: SSAValue, extent: Dim, extents: Shape) -> AffineExpr | None:
    """A loop along the whole axis, or a constant within it."""
    match op := index.owner:
        case IndexOp() if extents[op.dim.value.data] == extent:
            return AffineExpr.dimension(op.dim.value.data)
        case arith.ConstantOp(value=IntegerAttr() as number):
            at = number.value.data
            return AffineExpr.constant(at) if at >= 0 and lowest(extent) > at else None
        case arith.SelectOp(cond=SSAValue(owner=arith.CmpiOp() as test)):
            # torch-mlir reads element 0 if the extent is 1, where the loop is at 0 anyway.
            is_test = (_size(test.lhs), _size(test.rhs), test.predicate.value.data) == (
                extent,
                1,
                0,
            )
            return _subscript(op.rhs, extent, extents) if is_test and _size(op.lhs) == 0 else None
    return None


def _size(value: SSAValue) -> Dim | None:
    match op := value.owner:
        case itc.ExtentOp():
            return op.dim
        case arith.ConstantOp(value=IntegerAttr() as number):
            return number.value.data
    return None
