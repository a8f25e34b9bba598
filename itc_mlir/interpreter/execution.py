"""Running one op, and a block of ops."""

from collections.abc import Callable, Mapping, Sequence
from functools import singledispatch

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from itc_mlir.dialects.itc import FusedOp, inputs_of
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import Array
from itc_mlir.dialects.varying import at_sizes
from itc_mlir.errors import ExecutionError, UnsupportedError
from itc_mlir.sizes import Sizes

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
    sizes: Sizes | None = None,
) -> tuple[Array, ...]:
    """Run the ops, given their `known` inputs, and give the terminator's operands.

    Where axes vary, each op is first copied at the call's `sizes`, so evaluators see only numbers.
    """
    *ops, terminator = block.ops
    reads = [values_read(op) for op in (*ops, terminator)]
    last_read = {value: position for position, read in enumerate(reads) for value in read}
    values = dict(known)
    values.update({arg: _observed(arg, known[arg], observe) for arg in block.args})
    for position, op in enumerate(ops):
        operands = [values[value] for value in reads[position]]
        if isinstance(op, FusedOp):
            inputs = dict(zip(reads[position], operands, strict=True))
            results = run_block(op.body.block, inputs, observe, sizes)
        else:
            results = evaluate(at_sizes(op, reads[position], sizes) if sizes else op, operands)
        for result, array in zip(op.results, results, strict=True):
            values[result] = _observed(result, array, observe)
        for value in (*reads[position], *op.results):
            if last_read.get(value, position) == position:
                values.pop(value, None)
    return tuple(values[value] for value in terminator.operands)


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
