"""Gives each `?` a symbolic size, and makes what follows from the sizes an `itc.extent`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace as changed

from xdsl.dialects import arith, scf, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, IndexType, TensorType, i1, i64
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineExpr
from xdsl.rewriter import InsertPoint, Rewriter

from itc_mlir.dialects import itc
from itc_mlir.dialects.module import EXAMPLE_SHAPE, taken_from
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import dtype_of, element_of, shape_of, tensor_of_elements
from itc_mlir.dialects.varying import USUAL_SIZE, defined_by, state_axes, stated_axes
from itc_mlir.importers.linalg.legalizing.editing import before, empty, replace, retype, sizes_of
from itc_mlir.importers.linalg.legalizing.inference import Inference
from itc_mlir.importers.linalg.legalizing.ties import Retry, Ties
from itc_mlir.support.errors import FormatError
from itc_mlir.support.sizes import Axes, Dim, highest, is_fixed, is_name, roots_of, symbol

_OF_A_SLICE = {"static_offsets": "offsets", "static_sizes": "sizes", "static_strides": "strides"}
_SIZE_LISTS: dict[type[Operation], dict[str, str]] = {
    tensor.ExpandShapeOp: {"static_output_shape": "dynamic_output_shape"},
    tensor.ExtractSliceOp: _OF_A_SLICE,
    tensor.InsertSliceOp: _OF_A_SLICE,
    tensor.PadOp: {"static_low": "low", "static_high": "high"},
}


def name_sizes(function: FuncOp) -> None:
    declared = [_with_names(argument, function.args) for argument in function.args]
    ties = Ties({x: symbol(x) for shape in declared for x in shape if isinstance(x, str)})
    found = None
    while found is None:
        shapes = [tuple(ties.sizes.get(x, x) for x in shape) for shape in declared]  # pyright: ignore
        with suppress(Retry):
            found = Inference(function, shapes, ties)
    if min(map(highest, ties.margins), default=0) < 0:
        raise FormatError(f"{describe(function)}: no sizes of its inputs suit all of its ops")
    _apply(function, found)
    function.update_function_type()
    state_axes(function, _axes(function, ties))


def _with_names(argument: SSAValue, arguments: Sequence[SSAValue]) -> list[Dim | str]:
    hints, number = [x.name_hint for x in arguments], arguments.index(argument)
    are_distinct = len({*hints}) == len(hints) and all(x and is_name(f"{x}_00") for x in hints)
    stem = hints[number] if are_distinct else f"arg{number}"
    return [f"{stem}_{n}" if x == DYNAMIC_INDEX else x for n, x in enumerate(shape_of(argument))]


def _axes(function: FuncOp, ties: Ties) -> Axes:
    """The example is the stated one, or else a batch of one with a usual size for the rest."""
    function.arg_attrs, stated = taken_from(function.arg_attrs, EXAMPLE_SHAPE)
    axes, shapes = stated_axes(function).requiring(ties.margins), [*map(shape_of, function.args)]
    example = {**axes.example}
    for name, (number, axis, step, offset) in roots_of(shapes).items():
        if name in ties.sizes:
            size, (low, high) = (
                1 if axis == 0 and len(shapes[number]) > 2 else USUAL_SIZE,
                axes.range_of(name),
            )
            if isinstance(given := stated.get(number), DenseArrayBase) and axis < len(given):
                size = (given.get_values()[axis] - offset) // step
            example[name] = int(max(low, min(size, high)))
    return changed(axes, example=example)


def _apply(function: FuncOp, found: Inference) -> None:
    for op in [*function.walk()]:
        for value in defined_by(op):
            if isinstance(value.type, TensorType) and value in found.shapes:
                retype(value, tensor_of_elements(found.shapes[value], element_of(value)))
    for (op, position), shape in found.respelled.items():
        with before(op) as code:
            type_ = tensor_of_elements(shape, element_of(op.operands[position]))
            op.operands[position] = code.add(tensor.CastOp(op.operands[position], type_))
    for op in found.proved:
        Rewriter.erase_op(op)
    for op in [*function.walk(region_first=True)]:
        if isinstance(op, scf.IfOp) and _only_stretches(op, found):
            found.taken[op] = op.false_region.block
    for op in [*function.walk(region_first=True)]:
        if type(op) in _SIZE_LISTS:
            _restate_sizes(op, found)
    for op in [*function.walk(region_first=True)]:
        _simplify(op, found)


def _simplify(op: Operation, found: Inference) -> None:
    if isinstance(op, scf.IfOp) and op in found.taken:
        *ops, last = block.ops if (block := found.taken[op]) else [scf.YieldOp()]
        Rewriter.insert_op([block.detach_op(one) for one in ops if block], InsertPoint.before(op))
        replace(op, *last.operands)
    elif isinstance(op, tensor.CastOp) and op.source.type == op.dest.type:
        replace(op, op.source)
    elif isinstance(op, tensor.EmptyOp) and op.tensor in found.shapes:
        with before(op) as code:
            value = empty(code, found.shapes[op.tensor], element_of(op.tensor))
        value.owner.attributes = op.attributes  # pyright: ignore[reportAttributeAccessIssue]
        replace(op, value)
    elif op.operands and not op.regions and len(op.results) == 1:
        number, (result,) = found.numbers.scalars.get(op.results[0]), op.results
        if number is not None and (result.type != i1 or is_fixed(number)):
            with before(op) as code:
                is_index = result.type == IndexType()
                value = (
                    code.as_index(number)
                    if is_index
                    else code.constant(number, dtype_of(result)).ssa
                )
            replace(op, value)
        elif isinstance(op, arith.SelectOp) and isinstance(op.cond.owner, arith.ConstantOp):
            replace(op, op.lhs if op.cond.owner.value.value.data else op.rhs)  # pyright: ignore[reportAttributeAccessIssue]


def _restate_sizes(op: Operation, found: Inference) -> None:
    """An operand that turns out to be one number becomes part of the op's static list."""
    lists, segments = _SIZE_LISTS[type(op)], list[list[SSAValue]]()
    tensors = [x for x in op.operands if isinstance(x.type, TensorType)]
    for static, dynamic in lists.items():
        sizes = sizes_of(getattr(op, static), getattr(op, dynamic))
        numbers = [found.numbers.scalars.get(x) if isinstance(x, SSAValue) else x for x in sizes]
        fixed = [n if isinstance(n, int) else DYNAMIC_INDEX for n in numbers]
        segments.append([x for x, n in zip(sizes, fixed, strict=True) if n == DYNAMIC_INDEX])  # pyright: ignore[reportArgumentType]
        op.properties[static] = DenseArrayBase.from_list(i64, fixed)
    op.operands = [*tensors, *(x for segment in segments for x in segment)]
    if (counts := op.properties.get("operandSegmentSizes")) is not None:
        lengths = [*[1] * len(tensors), *map(len, segments)]
        op.properties["operandSegmentSizes"] = DenseArrayBase.from_list(counts.elt_type, lengths)  # pyright: ignore[reportAttributeAccessIssue]


def _only_stretches(op: scf.IfOp, found: Inference) -> bool:
    """TOSA stretches an axis if its extent is 1. Where the two shapes are equal, that is a copy."""
    if len(op.results) != 1 or not isinstance(
        copy := _yielded(op.true_region.block).owner, GenericOp
    ):
        return False
    source, body = _yielded(op.false_region.block), copy.body.block
    if [*copy.inputs] != [source] or _yielded(body) is not body.args[0] or len(body.ops) > 1:
        return False
    shape, zero = shape_of(source), found.numbers.differences.get(op.cond)
    read, written = (map_.data.results for map_ in copy.indexing_maps)
    return (
        source.type == copy.results[0].type
        and all(
            isinstance(x, itc.ExtentOp | tensor.DimOp | tensor.EmptyOp | arith.ConstantOp)
            for x in [*op.true_region.ops][:-2]
        )
        and len(op.false_region.ops) == 1
        and written == tuple(map(AffineExpr.dimension, range(len(shape))))
        and all(
            a == b or (a == AffineExpr.constant(0) and extent - 1 in (0, zero))
            for a, b, extent in zip(read, written, shape, strict=True)
        )
    )


def _yielded(block: Block) -> SSAValue:
    *_, last = block.ops
    return last.operands[0]
