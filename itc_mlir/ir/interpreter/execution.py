"""Running one op, and a block of ops."""

from collections.abc import Callable, Mapping, Sequence
from functools import singledispatch

import numpy as np
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.utils.exceptions import VerifyException

from itc_mlir.dialects.control import is_control_flow
from itc_mlir.dialects.dims import BindSizeOp
from itc_mlir.dialects.itc import FusedOp, inputs_of
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import Array
from itc_mlir.dialects.varying import at_sizes, branch_conditions, data_conditions
from itc_mlir.support.errors import ExecutionError, UnsupportedError
from itc_mlir.support.limits import MOST_ROOM
from itc_mlir.support.sizes import describe_condition, is_room, substitute

Observer = Callable[[SSAValue, Array], Array | None]


@singledispatch
def semantics(op: Operation, *operands: Array) -> Array | tuple[Array, ...]:
    """What an op computes. Evaluators register here, and never write to their operands."""
    raise UnsupportedError(f"the interpreter cannot run {describe(op)}")


def values_read(op: Operation) -> Sequence[SSAValue]:
    """The op's operands, or for an op with a body, the distinct values that it reads."""
    return inputs_of(op) if op.regions else op.operands


def evaluate(op: Operation, operands: Sequence[Array]) -> tuple[Array, ...]:
    """The op's results, given an array for each of `values_read(op)`. They may be views."""
    # Infinities and NaN are values like any other, and integers wrap.
    with np.errstate(all="ignore"):
        results = semantics(op, *operands)
    return tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))


def run_block(
    block: Block,
    known: Mapping[SSAValue, Array],
    observe: Observer | None = None,
    sizes: dict[str, int] | None = None,
) -> tuple[Array, ...]:
    """Run the ops, given their `known` inputs, and give the terminator's operands.

    Where axes vary, each op is first copied at the call's `sizes`, so evaluators see only numbers.
    The sizes that depend on the data are added as they are found.
    """
    *ops, terminator = block.ops
    sizes = {} if sizes is None else sizes
    reads = [values_read(op) for op in (*ops, terminator)]
    last_read = {value: position for position, read in enumerate(reads) for value in read}
    values = dict(known)
    values.update({arg: _observed(arg, known[arg], observe) for arg in block.args})
    for position, op in enumerate(ops):
        operands = [values[value] for value in reads[position]]
        if isinstance(op, FusedOp) or is_control_flow(op):
            inputs = dict(zip(reads[position], operands, strict=True))
            results = _run_regions(op, inputs, observe, sizes)
        elif isinstance(op, BindSizeOp):
            count, results = int(operands[0]), ()
            if is_room(room := str(op.bound)):
                sizes[room] = min(max(count, 1), MOST_ROOM)
            bound = substitute(op.bound, sizes)
            check(0 <= count <= bound, op, f"the size {count} is not between 0 and {bound}")
            sizes[op.symbol] = count
        else:
            for margin in data_conditions(op) if sizes else ():
                check(substitute(margin, sizes) >= 0, op, describe_condition(margin))
            try:
                results = evaluate(at_sizes(op, reads[position], sizes) if sizes else op, operands)
            except VerifyException as error:  # The op is valid, but not at these sizes.
                raise ExecutionError(f"{describe(op)}: {error}") from None
        for result, array in zip(op.results, results, strict=True):
            values[result] = _observed(result, array, observe)
        for value in (*reads[position], *op.results):
            if last_read.get(value, position) == position:
                values.pop(value, None)
    return tuple(values[value] for value in terminator.operands)


def _run_regions(
    op: Operation, inputs: Mapping[SSAValue, Array], observe: Observer | None, sizes: dict[str, int]
) -> tuple[Array, ...]:
    def run(region: Region, arguments: Sequence[Array] = ()) -> tuple[Array, ...]:
        if not region.blocks:
            return ()
        for margin in branch_conditions(region.block) if sizes else ():
            check(substitute(margin, sizes) >= 0, op, describe_condition(margin))
        known = {**inputs, **dict(zip(region.block.args, arguments, strict=True))}
        return run_block(region.block, known, observe, sizes)

    operands = [inputs[value] for value in op.operands]
    if op.name != "scf.while":
        return run(op.regions[1 if operands and not operands[0] else 0])
    goes_on, *passed = run(op.regions[0], operands)
    while goes_on:
        goes_on, *passed = run(op.regions[0], run(op.regions[1], passed))
    return tuple(passed)


def check(condition: Array | bool, op: Operation, failure: str) -> None:
    """Stop the run unless `condition` holds everywhere."""
    if not np.all(condition):
        raise ExecutionError(f"{describe(op)}: {failure}")


@semantics.register
def _fused(op: FusedOp, *inputs: Array) -> tuple[Array, ...]:
    return run_block(op.body.block, dict(zip(values_read(op), inputs, strict=True)))


def _observed(value: SSAValue, array: Array, observe: Observer | None) -> Array:
    replacement = observe(value, array) if observe else None
    return array if replacement is None else replacement
