"""Control flow between ops on tensors: upstream's `scf.if`, `scf.while` and `cf.assert`.

Each reads its condition with a `tensor.extract` from a scalar tensor.
"""

from collections.abc import Iterator

from xdsl.ir import Block, Operation


def is_control_flow(op: Operation) -> bool:
    # By name, so that a module without them never imports the scf dialect.
    return op.name in ("scf.if", "scf.while")


def is_branch(op: Operation) -> bool:
    """Between ops on tensors, and not within the body of one."""
    parent = op.parent_op()
    is_outer = parent is None or parent.name == "func.func" or is_control_flow(parent)
    return op.name == "scf.if" and is_outer


def blocks_within(block: Block) -> Iterator[Block]:
    """The block, and then those of its branches and loops."""
    yield block
    for op in filter(is_control_flow, block.ops):
        for inner in (inner for region in op.regions for inner in region.blocks):
            yield from blocks_within(inner)


def is_in_control_flow(op: Operation) -> bool:
    return (parent := op.parent_op()) is not None and is_control_flow(parent)
