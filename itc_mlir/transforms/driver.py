"""Applies rules to a module until none matches.

A rule is a function from an op to the value that replaces its result, or to None. The annotation
of its parameter says which ops it sees. It checks everything first, and then builds ops without
placing them: the driver inserts them, gives them locations, and erases what is no longer read.
A rule that comes close to matching raises `Declined`, and its reason becomes a remark. A rule that
asks what only a call's sizes could answer has declined too.
Rules see the ops of functions, branches and loops, never those inside an `itc.fused`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple
from functools import cache
from typing import Any, get_type_hints

from xdsl.dialects.builtin import ModuleOp, UnknownLoc
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, OpResult, SSAValue

from itc_mlir.dialects.control import blocks_within
from itc_mlir.dialects.itc import ExtentOp, ItcOp, ParameterOp, Weight, WeightAttr, inputs_of
from itc_mlir.dialects.itc.tiling import keep_tiling
from itc_mlir.dialects.origin import Origin, describe, merged_location, origins
from itc_mlir.support.errors import ItcError
from itc_mlir.support.remarking import Remark, is_listening, publish
from itc_mlir.support.sizes import NeedsFixedSize

Rule = Callable[[Any], SSAValue | None]

_MOST_REWRITES_PER_OP = 100
_PURE_DIALECTS = ("affine", "arith", "linalg", "math", "tensor")


class Declined(Exception):
    """Its message continues a sentence about the op: "is not folded: the weight is shared"."""


def remark_on(op: Operation, message: str) -> None:
    if is_listening():
        publish(Remark(op.name, message, *astuple(next(iter(origins(op)), Origin("")))))


def function_blocks(module: ModuleOp) -> Iterator[Block]:
    for op in module.ops:
        if isinstance(op, FuncOp):
            yield from (inner for block in op.body.blocks for inner in blocks_within(block))
        elif isinstance(op, ModuleOp):
            yield from function_blocks(op)


def apply_rules(module: ModuleOp, rules: Sequence[Rule], remarks: bool = True) -> None:
    """Rewrite `module` in place. Of the rules that match an op, the first wins.

    Turn `remarks` off where the same rules get another chance later.
    """

    @cache
    def rules_for(kind: type[Operation]) -> list[Rule]:
        return [rule for rule in rules if issubclass(kind, _matched_ops(rule))]

    remove_dead_ops(module)
    for block in function_blocks(module):
        allowance = _MOST_REWRITES_PER_OP * len(block.ops)
        while rewrites := _sweep(block, rules_for, allowance, declined := []):
            allowance -= rewrites
        for op, reason in declined if remarks else ():
            remark_on(op, reason)


def replace(op: Operation, value: SSAValue) -> list[Operation]:
    """Put `value` in the place of `op`'s result, and give the ops that this inserted."""
    (result,) = op.results
    if value.type != result.type:
        raise ItcError(f"a rewrite turned {describe(op)} from {result.type} into {value.type}")
    inserted = insert_before(op, value)
    result.replace_all_uses_with(value)
    erased = [dead for dead in erase_if_dead([op]) if not _is_constant(dead)] or [op]
    keep_tiling(erased, inserted)
    for new in inserted:
        if isinstance(new.location, UnknownLoc) and not _is_constant(new):
            # A convolution that absorbs its neighbours is still known by its own name.
            sources = sorted(erased, key=lambda old, new=new: old.name != new.name)
            new.location = merged_location(sources) if len(sources) > 1 else sources[0].location
    return inserted


def insert_before(anchor: Operation, value: SSAValue) -> list[Operation]:
    """Place the unplaced ops that compute `value`, operands first."""
    assert anchor.parent is not None
    inserted, pending = list[Operation](), _unplaced([value])
    while pending:
        if pending[-1].parent is not None:
            pending.pop()
        elif operands := _unplaced(pending[-1].operands):
            pending += reversed(operands)
        else:
            inserted.append(pending.pop())
            anchor.parent.insert_op_before(inserted[-1], anchor)
    return inserted


def erase_if_dead(ops: Iterable[Operation]) -> list[Operation]:
    """Erase those of `ops` that nothing reads, then whatever only they read."""
    erased, pending = list[Operation](), list(ops)
    while pending:
        op = pending.pop()
        if op.parent and not any(result.uses for result in op.results) and _is_pure(op):
            read = inputs_of(op) if op.regions else op.operands
            pending += [value.op for value in reversed(read) if isinstance(value, OpResult)]
            op.parent.erase_op(op)
            erased.append(op)
            if isinstance(op, ParameterOp):
                release_weight(op)
    return erased


def release_weight(op: ParameterOp) -> None:
    """IR is cyclic, so an op that is dropped would hold its array until the collector next runs."""
    op.weight = WeightAttr(Weight(op.weight.data.name))


def remove_dead_ops(module: ModuleOp) -> None:
    for block in function_blocks(module):
        erase_if_dead(block.ops)


def _sweep(
    block: Block,
    rules_for: Callable[[type], list[Rule]],
    allowance: int,
    declined: list[tuple[Operation, str]],
) -> int:
    """Visit each op in order, new ones included, and count the rewrites."""
    rewrites, op = 0, block.first_op
    while op is not None:
        following = op.next_op
        for rule in rules_for(type(op)):
            try:
                if (value := rule(op)) is None:
                    continue
            except NeedsFixedSize:
                continue
            except Declined as reason:
                declined.append((op, str(reason)))
                continue
            rewrites += 1
            if rewrites > allowance:
                raise ItcError(f"rewriting does not settle: {rule.__name__} on {describe(op)}")
            following = next(iter(replace(op, value)), following)
            break
        op = following
    return rewrites


@cache
def _matched_ops(rule: Rule) -> Any:
    return next(iter(get_type_hints(rule).values()))


def _unplaced(values: Iterable[SSAValue]) -> list[Operation]:
    return [v.op for v in values if isinstance(v, OpResult) and v.op.parent is None]


def _is_constant(op: Operation) -> bool:
    return isinstance(op, ParameterOp) or op.name in (
        "itc.constant",
        "arith.constant",
        "tensor.empty",
    )


def _is_pure(op: Operation) -> bool:
    return isinstance(op, ItcOp | ExtentOp) or (
        bool(op.results) and op.dialect_name() in _PURE_DIALECTS
    )
