"""Groups a producer and the elementwise ops after it into an `itc.fused`.

A group grows backward from its last op, and takes an op only if all of that op's readers are in
the epilogue already. So only the last value is read outside, and the group can stand where its
last op stood without forming a cycle.
"""

from collections.abc import Collection
from dataclasses import dataclass
from types import UnionType

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc
from itc_mlir.dialects.calls import inline_calls
from itc_mlir.dialects.types import dtype_of, shape_of
from itc_mlir.support.remarking import is_listening
from itc_mlir.transforms.batch_norm import expand_batch_norm, fold_batch_norm
from itc_mlir.transforms.driver import apply_rules, function_blocks, remark_on, remove_dead_ops
from itc_mlir.transforms.values import made_by, readers, source_name

_PRODUCERS = (
    itc.WeightedOp
    | itc.GroupedLinearOp
    | itc.MatmulOp
    | itc.AttentionOp
    | itc.PackedAttentionOp
    | itc.PoolOp
    | itc.RowNormOp
    | itc.SoftmaxOp
    | itc.GatherOp
)
_MOST_EPILOGUE_OPS = 32
"""Kernels repeat the epilogue for every register of a tile, so its length bounds their size."""


@dataclass(frozen=True)
class Selection:
    """Which ops may fuse."""

    producers: type | UnionType
    epilogue: type | UnionType
    needs_producer: bool = True
    also: Collection[Operation] = ()
    """Single ops that may join an epilogue, whatever their kind."""


@dataclass(frozen=True)
class FuseEpilogues(ModulePass):
    """Fuse elementwise ops into the op that feeds them, or else with each other, as one loop.

    An epilogue may branch, and may read side inputs such as a bias or a residual. A batch norm
    takes part as a product and a sum.
    """

    name = "fuse-epilogues"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        inline_calls(op)
        apply_rules(op, [expand_batch_norm])
        fuse(op, Selection(_PRODUCERS, itc.ElementwiseOp, needs_producer=False))


@dataclass(frozen=True)
class FuseConvRelu(ModulePass):
    """Fuse each ReLU into the convolution that feeds only it."""

    name = "fuse-conv-relu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        fuse(op, Selection(itc.ConvOp, itc.ReluOp))


@dataclass(frozen=True)
class FuseConvBnRelu(ModulePass):
    """Fuse each convolution with the batch norm and the ReLU after it.

    The batch norm folds into the weights where those and its statistics are known. Otherwise its
    scale and shift go into the epilogue, with the ReLU.
    """

    name = "fuse-conv-bn-relu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        affine_ops = set[Operation]()

        def into_epilogue(norm: itc.BatchNormOp) -> SSAValue | None:
            if not made_by(norm.input, itc.ConvOp) or not norm.input.has_one_use():
                return None
            result = value = expand_batch_norm(norm)
            while step := made_by(value, itc.BinaryOp):
                affine_ops.add(step)
                value = step.lhs
            return result

        inline_calls(op)
        apply_rules(op, [fold_batch_norm])
        apply_rules(op, [into_epilogue])
        fuse(op, Selection(itc.ConvOp, itc.ReluOp, also=affine_ops))


@dataclass(frozen=True)
class FuseLinearRelu(ModulePass):
    """Fuse each ReLU into the linear that feeds only it."""

    name = "fuse-linear-relu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        fuse(op, Selection(itc.LinearOp, itc.ReluOp))


def fuse(module: ModuleOp, selection: Selection) -> None:
    inline_calls(module)
    remove_dead_ops(module)
    for block in function_blocks(module):
        position = {op: index for index, op in enumerate(block.ops)}
        for last in reversed(position):
            if last.parent is not block or not _fits_epilogue(last, selection):
                continue
            epilogue, producers = _feeders(last, selection, position)
            members = _with_one_producer(epilogue, producers) if producers else epilogue
            if len(members) > 1 and (producers or not selection.needs_producer):
                _enclose(block, members)
        for op in block.ops if is_listening() else ():
            if reason := _why_unfused(op, selection):
                remark_on(op, f"is not fused: {reason}")


def _why_unfused(op: Operation, selection: Selection) -> str | None:
    """For an op that fusion has left alone, though it is of a kind that may fuse."""
    if isinstance(op, selection.producers):
        return _why_result_is_stored(op.results[0], selection)
    if not isinstance(op, selection.epilogue) or not op.operands:
        return None
    if not _fits_epilogue(op, selection):
        return "it does not compute each element from the matching elements of its operands"
    value = max(op.operands, key=lambda x: shape_of(x) == shape_of(op.results[0]))
    if isinstance(value.owner, selection.producers | itc.FusedOp):
        return (
            f"the result of {source_name(value)} goes to memory, because "
            + _why_result_is_stored(value, selection)
        )
    if selection.needs_producer:
        return f"its input is {source_name(value)}, which this pass does not fuse"
    return None


def _why_result_is_stored(value: SSAValue, selection: Selection) -> str:
    reading = [*dict.fromkeys(readers(value))]
    names = " and ".join(sorted(op.name for op in reading))
    if len(reading) > 1:
        return f"it has several readers, {names}"
    (reader,) = reading
    if not _fits_epilogue(reader, selection):
        return f"its reader {names} cannot be in an epilogue of this pass"
    if shape_of(reader.results[0]) != shape_of(value):
        return f"its reader {names} broadcasts it to a larger shape"
    if isinstance(reader.parent_op(), itc.FusedOp):
        return f"its reader {names} is fused with another op"
    if isinstance(value.owner, itc.FusedOp):
        return "its epilogue is complete"
    return f"its reader {names} is in a branch or a loop"


def _fits_epilogue(op: Operation, selection: Selection) -> bool:
    is_selected = isinstance(op, selection.epilogue) or op in selection.also
    return is_selected and isinstance(op, itc.ElementwiseOp) and op.fusable


def _feeders(
    last: Operation, selection: Selection, position: dict[Operation, int]
) -> tuple[list[Operation], list[Operation]]:
    """The elementwise ops and the producers whose results reach only `last`, each in order."""
    epilogue, producers, shape = [last], list[Operation](), shape_of(last.results[0])
    frontier = {source for source in _sources(last) if source in position}
    while frontier:
        # Taking the latest first settles all of an op's readers before the op itself.
        op = max(frontier, key=position.__getitem__)
        frontier.remove(op)
        is_elementwise = _fits_epilogue(op, selection)
        if not (is_elementwise or isinstance(op, selection.producers)):
            continue
        if shape_of(op.results[0]) != shape or not _is_read_only_by(op, epilogue):
            continue
        if not is_elementwise:
            producers.append(op)
        elif len(epilogue) < _MOST_EPILOGUE_OPS:
            epilogue.append(op)
            frontier |= {source for source in _sources(op) if source in position}
    return epilogue[::-1], producers[::-1]


def _with_one_producer(epilogue: list[Operation], producers: list[Operation]) -> list[Operation]:
    """Give the epilogue to the latest producer, and leave the others their own part of it."""
    *rivals, producer = producers
    theirs = _downstream(rivals, epilogue) - _downstream([producer], epilogue)
    kept = list[Operation]()
    for op in reversed(epilogue):
        # A rival stores the narrow side of a widening op, such as the input of a dequantize.
        if not kept or (_is_read_only_by(op, kept) and (op not in theirs or _widens(op))):
            kept.append(op)
    return [producer, *reversed(kept)]


def _downstream(starts: list[Operation], ops: list[Operation]) -> set[Operation]:
    reached = set(starts)
    for op in ops:
        if not reached.isdisjoint(_sources(op)):
            reached.add(op)
    return reached


def _sources(op: Operation) -> set[Operation]:
    return {value.op for value in op.operands if isinstance(value, OpResult)}


def _is_read_only_by(op: Operation, group: Collection[Operation]) -> bool:
    return all(reader in group for reader in readers(op.results[0]))


def _widens(op: Operation) -> bool:
    converts = isinstance(op, itc.CastOp | itc.DequantizeOp)
    return converts and dtype_of(op.results[0]).itemsize > dtype_of(op.operands[0]).itemsize


def _enclose(block: Block, members: list[Operation]) -> None:
    following, result = members[-1].next_op, members[-1].results[0]
    assert following is not None
    fused = itc.FusedOp([block.detach_op(op) for op in members])
    fused.location = members[0].location
    block.insert_op_before(fused, following)
    result.replace_uses_with_if(fused.result, lambda use: use.operation.parent_op() is not fused)
