"""Building upstream ops on any element type, and putting them in the place of others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from xdsl.dialects import tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, UnknownLoc
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineExpr
from xdsl.rewriter import InsertPoint, Rewriter

from itc_mlir.dialects.structured.nests import StructuredOp, iterators_of, maps_of
from itc_mlir.dialects.types import Shape, element_of, shape_of, tensor_of_elements
from itc_mlir.lowering.linalg.bodies import Code
from itc_mlir.support.sizes import Dim, is_fixed

Size = Dim | SSAValue


@contextmanager
def code_at(place: InsertPoint, source: Operation) -> Iterator[Code]:
    """What is built in it is inserted there, with the location of `source`."""
    yield (code := Code(Block()))
    for op in code.block.walk():
        if isinstance(op.location, UnknownLoc):
            op.location = source.location
    Rewriter.insert_op([code.block.detach_op(op) for op in [*code.block.ops]], place)


def before(op: Operation) -> AbstractContextManager[Code]:
    return code_at(InsertPoint.before(op), op)


def replace(op: Operation, *values: SSAValue) -> None:
    for old, new in zip(op.results, values, strict=True):
        if isinstance(new.owner, Operation):
            new.name_hint = new.name_hint or old.name_hint
    Rewriter.replace_op(op, [], values)


def retype(value: SSAValue, type_: Attribute) -> None:
    value._type = type_  # pyright: ignore[reportAttributeAccessIssue]


def sizes_of(static: DenseArrayBase[Any], dynamic: Iterable[SSAValue]) -> list[Size]:
    """An op's list of sizes, of which some are operands."""
    given = iter(dynamic)
    return [next(given) if n == DYNAMIC_INDEX else int(n) for n in static.get_values()]


def empty(code: Code, shape: Shape, element: Attribute) -> SSAValue:
    varying = [code.extent(dim) for dim in shape if not is_fixed(dim)]
    return code.add(tensor.EmptyOp(varying, tensor_of_elements(shape, element)))


def nest(
    code: Code,
    inputs: Sequence[SSAValue],
    target: SSAValue,
    element: Callable[[Code, Sequence[SSAValue]], SSAValue],
) -> SSAValue:
    """A parallel `linalg.generic` over tensors of one shape, and scalars."""
    operands = [*inputs, target]
    body = Code(Block(arg_types=map(element_of, operands)))
    body.block.add_op(linalg.YieldOp(element(body, body.block.args[:-1])))
    maps = maps_of(len(shape_of(target)), *(range(len(shape_of(x))) for x in operands))
    region = Region(body.block)
    return code.add(
        linalg.GenericOp(inputs, [target], region, maps, iterators_of(maps), [target.type])
    )


def positions(code: Code, count: int) -> list[SSAValue]:
    return [code.add(linalg.IndexOp(loop)) for loop in range(count)]


def copied(code: Code, block: Block, arguments: Sequence[SSAValue]) -> list[SSAValue]:
    """Append a block's ops, run on those arguments, and give what it yields."""
    values = dict[SSAValue, SSAValue](zip(block.args, arguments, strict=True))
    *ops, terminator = block.ops
    code.block.add_ops(op.clone(values) for op in ops)
    return [values.get(value, value) for value in terminator.operands]


def with_operands(
    op: StructuredOp,
    inputs: Sequence[SSAValue],
    rows: Sequence[Sequence[AffineExpr]],
) -> None:
    """Replace it by a generic with other inputs. The caller has changed the body's arguments."""
    iterators, maps = op.get_iterator_types(), op.get_indexing_maps().data[len(op.inputs) :]
    maps = [*maps_of(len(iterators), *rows), *maps]
    body = op.detach_region(op.body)
    generic = linalg.GenericOp(inputs, op.outputs, body, maps, iterators, op.result_types)
    generic.location, generic.attributes = op.location, op.attributes
    Rewriter.replace_op(op, generic)


def input_rows(op: StructuredOp) -> list[Sequence[AffineExpr]]:
    return [map_.data.results for map_ in op.get_indexing_maps().data[: len(op.inputs)]]
