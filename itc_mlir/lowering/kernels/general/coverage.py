"""What the general kernel handles. `legalize-linalg` rewrites everything else into these forms."""

from xdsl.dialects import affine, arith, cf, scf, tensor
from xdsl.dialects.builtin import IntegerAttr, TensorType
from xdsl.dialects.linalg.ops import IndexOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineConstantExpr, AffineDimExpr

from itc_mlir.dialects.dims import ExtentOp
from itc_mlir.dialects.structured import StructuredOp, reduced_loops
from itc_mlir.dialects.structured.nests import linear_terms
from itc_mlir.dialects.types import shape_of

_READS = (ExtentOp, IndexOp, affine.ApplyOp, cf.AssertOp, tensor.ExtractOp)


def is_scalar_op(op: Operation) -> bool:
    """Whether it only reads and computes scalars, and has no regions."""
    is_math = op.dialect_name() in ("arith", "math")
    return (is_math or isinstance(op, _READS)) and not any(map(_is_tensor, op.results))


def why_not_vectorized(op: StructuredOp) -> str | None:
    """Each point of the parallel loops must have one element of each result to itself."""
    maps = [map_.data for map_ in op.get_indexing_maps()]
    parallel = sorted({*range(len(op.get_iterator_types()))} - {*reduced_loops(op)})
    if odd := next((map_ for map_ in maps if linear_terms(map_) is None), None):
        return f"the indexing map {odd} is not linear"
    for output, map_ in zip(op.outputs, maps[len(op.inputs) :], strict=True):
        axes = zip(map_.results, shape_of(output), strict=True)
        used = [x for x, extent in axes if (x, extent) != (AffineConstantExpr(0), 1)]
        loops = sorted(x.position for x in used if isinstance(x, AffineDimExpr))
        if len(loops) < len(used) or loops != parallel:
            return f"the indexing map {map_} of a result is no permutation of the parallel loops"
    *body, _ = op.body.ops
    return next((f"its body has {x.name}" for x in body if not is_scalar_op(x)), None)


def is_scalar_loop(op: scf.ForOp) -> bool:
    """Whether it works on single elements, and may update each tensor that it carries in place."""
    block, step = op.body.block, op.step.owner
    *body, last = block.ops
    number = step.value if isinstance(step, arith.ConstantOp) else None
    ends = [
        _last_version(x) if _is_tensor(x) else y
        for x, y in zip(block.args[1:], last.operands, strict=True)
    ]
    return (
        isinstance(number, IntegerAttr)
        and number.value.data > 0
        and ends == [*last.operands]
        and all(map(_is_in_order, body))
    )


def _is_in_order(op: Operation) -> bool:
    if isinstance(op, scf.IfOp):
        inner = (x for region in op.regions if region.blocks for x in [*region.ops][:-1])
        return not any(map(_is_tensor, op.results)) and all(map(_is_in_order, inner))
    if isinstance(op, scf.ForOp | tensor.InsertOp):
        updated = [op.dest] if isinstance(op, tensor.InsertOp) else filter(_is_tensor, op.iter_args)
        is_own = all(_block_of(x) is op.parent for x in updated)
        return is_own and (isinstance(op, tensor.InsertOp) or is_scalar_loop(op))
    return is_scalar_op(op)


def _last_version(value: SSAValue) -> SSAValue | None:
    """Follow a carried tensor through its updates. None if an old version is read after one."""
    block = _block_of(value)
    while True:
        takers = [use for use in value.uses if not isinstance(use.operation, tensor.ExtractOp)]
        if len(takers) != 1 or (taker := takers[0].operation).parent is not block or not block:
            return None
        readers = (block.find_ancestor_op_in_block(use.operation) for use in value.uses)
        if sum(x is not None and not x.is_before_in_block(taker) for x in readers) > 1:
            return None
        if taker is block.last_op:
            return value
        if not isinstance(taker, scf.ForOp | tensor.InsertOp):
            return None
        value = taker.results[
            takers[0].index - len(taker.operands) if isinstance(taker, scf.ForOp) else 0
        ]


def _block_of(value: SSAValue) -> Block | None:
    return value.owner if isinstance(value.owner, Block) else value.owner.parent


def _is_tensor(value: SSAValue) -> bool:
    return isinstance(value.type, TensorType)
