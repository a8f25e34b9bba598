"""`scf.for`, the branches inside it, and reads and writes of single elements."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects import scf, tensor
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Block, Operation, SSAValue

from itc_mlir.dialects.types import Array, Shape, dtype_of
from itc_mlir.ir.interpreter.execution import check, values_read
from itc_mlir.ir.interpreter.linalg.routine import Function, Routine, prepares


@prepares(tensor.ExtractOp)
def _extract(op: tensor.ExtractOp) -> Function:
    return lambda source, *indices: source[_checked(op, indices, source.shape)]


@prepares(tensor.InsertOp)
def _insert(op: tensor.InsertOp) -> Function:
    copies = _needs_copy(op.dest, op)

    def insert(element: Array, target: Array, *indices: Array) -> Array:
        result = np.array(target) if copies else target
        result[_checked(op, indices, target.shape)] = element
        return result

    return insert


@prepares(scf.ForOp)
def _for(op: scf.ForOp) -> Function:
    outside, block = values_read(op), op.body.block
    *ops, terminator = block.ops
    body = Routine([*outside, *block.args], ops, terminator.operands)
    slots, counter = [outside.index(value) for value in op.operands], dtype_of(op.lb).type
    first_copies, later_copies = (
        [_needs_copy(value, user) for value in values]
        for user, values in ((op, op.iter_args), (terminator, terminator.operands))
    )

    def loop(*inputs: Array) -> tuple[Array, ...]:
        start, stop, step, *carried = (inputs[slot] for slot in slots)
        check(step > 0, op, "the step must be positive")
        carried = _copied(carried, first_copies)
        for index in range(start, stop, step):
            carried = _copied(body(*inputs, counter(index), *carried), later_copies)
        return tuple(carried)

    return loop


@prepares(scf.IfOp)
def _if(op: scf.IfOp) -> Function:
    outside, branches = values_read(op), list[Function]()
    for region in op.regions:
        ops = [*region.ops] if region.blocks else []
        branches.append(Routine(outside, ops[:-1], ops[-1].operands if ops else ()))
    return lambda *inputs: tuple(branches[not inputs[0]](*inputs))


def _copied(arrays: Sequence[Array], copies: Sequence[bool]) -> list[Array]:
    return [np.array(x) if copy else x for x, copy in zip(arrays, copies, strict=True)]


def _needs_copy(value: SSAValue, user: Operation) -> bool:
    """Whether anything else could see a write to the tensor that `user` takes.

    A loop owns the tensors that it carries, so a chain of inserts into one takes linear time.
    """
    if not isinstance(value.type, TensorType):
        return False
    owner, block = value.owner, user.parent
    owned = owner is block or (
        isinstance(owner, tensor.InsertOp | scf.ForOp) and owner.parent is block
    )
    if not (owned and isinstance(block, Block) and isinstance(block.parent_op(), scf.ForOp)):
        return True
    others = [use.operation for use in value.uses]
    others.remove(user)
    return not all(
        isinstance(other, tensor.ExtractOp)
        and other.parent is block
        and other.is_before_in_block(user)
        for other in others
    )


def _checked(op: Operation, indices: tuple[Array, ...], shape: Shape) -> tuple[Array, ...]:
    for index, extent in zip(indices, shape, strict=True):
        # Reducing a scalar would take longer than the rest of a loop's step.
        if index.ndim or not 0 <= index < extent:
            check((index >= 0) & (index < extent), op, "an index is out of range")
    return indices
