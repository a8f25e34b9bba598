"""Merges linears that read one input."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects.itc import LinearOp, SliceOp, constant_op, constant_value
from itc_mlir.dialects.itc.tiling import TILING
from itc_mlir.dialects.origin import merged_location
from itc_mlir.dialects.strided import ViewOp
from itc_mlir.dialects.types import FLOATS, dtype_of, shape_of
from itc_mlir.transforms.driver import (
    function_blocks,
    insert_before,
    remark_on,
    remove_dead_ops,
    replace,
)
from itc_mlir.transforms.values import parameter_name, readers


@dataclass(frozen=True)
class MergeProjections(ModulePass):
    """Turn sibling linears, such as attention's Q, K and V, into one linear and slices of it.

    Only linears whose results go straight into views merge, since the others have an epilogue to
    lose. A weight that is also used in another way is not copied.
    """

    name = "merge-projections"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        remove_dead_ops(op)
        for block in function_blocks(op):
            by_input = defaultdict[tuple, list[LinearOp]](list)
            for member in block.ops:
                if not isinstance(member, LinearOp):
                    continue
                if (reason := _why_apart(member)) is None:
                    by_input[member.input, dtype_of(member.weight)].append(member)
                elif sum(isinstance(reader, LinearOp) for reader in readers(member.input)) > 1:
                    remark_on(member, f"is not merged with its siblings: {reason}")
            # Layers that share all their weights also share the merged ones.
            by_weights = defaultdict[tuple, list[list[LinearOp]]](list)
            for siblings in by_input.values():
                by_weights[tuple((one.weight, one.bias) for one in siblings)].append(siblings)
            for groups in by_weights.values():
                if len(groups[0]) > 1 and _own_their_weights(groups):
                    weights = _joined_weights(groups[0])
                    for siblings in groups:
                        _merge(siblings, weights)
                elif len(groups[0]) > 1:
                    remark_on(groups[0][0], "is not merged with its siblings: a weight is shared")


def _why_apart(op: LinearOp) -> str | None:
    if any(constant_value(weight) is None for weight in op.operands[1:]):
        return "its weights are not known"
    if TILING in op.attributes:
        return "it is tiled by hand"
    for reader in readers(op.result):
        if not isinstance(reader, ViewOp):
            return f"its reader {reader.name} is not a reshape, transpose or slice"
    return None if dtype_of(op.result) in FLOATS else "it multiplies integers"


def _own_their_weights(groups: list[list[LinearOp]]) -> bool:
    members: set[Operation] = {op for siblings in groups for op in siblings}
    return all(reader in members for op in groups[0] for reader in readers(op.weight))


def _joined_weights(siblings: list[LinearOp]) -> list[SSAValue]:
    stem = _joined_name([parameter_name(op.weight) or "constant" for op in siblings])
    weight = np.concatenate([np.asarray(constant_value(op.weight)) for op in siblings])
    joined: list[SSAValue] = [constant_op(weight, f"{stem}.weight").result]
    if any(op.bias is not None for op in siblings):
        biases = [
            np.zeros(shape_of(op.weight)[0], dtype_of(op.result)) if bias is None else bias
            for op in siblings
            for bias in [constant_value(op.bias)]
        ]
        joined.append(constant_op(np.concatenate(biases), f"{stem}.bias").result)
    return joined


def _joined_name(names: list[str]) -> str:
    """`attn.q.weight` and `attn.k.weight` give `attn.q+k`."""
    modules = [name.partition(":")[0].removesuffix(".weight") for name in names]
    parent = modules[0][: modules[0].rfind(".") + 1]
    return parent + "+".join(module.removeprefix(parent) for module in modules)


def separate_names(joined: str, modules: list[str]) -> list[str]:
    """Undo `_joined_name`. The merged linear's `modules` tell which names had another parent."""
    first, *others = joined.partition(":")[0].removesuffix(".weight").split("+")
    parent = first[: first.rfind(".") + 1]
    return [first, *(name if name in modules else parent + name for name in others)]


def _merge(siblings: list[LinearOp], weights: list[SSAValue]) -> None:
    merged = LinearOp(siblings[0].input, weights[0], *weights[1:2])  # pyright: ignore[reportArgumentType]
    merged.location = merged_location(siblings)
    insert_before(siblings[0], merged.result)
    offset = 0
    for op in siblings:
        shape = shape_of(op.result)
        replace(op, SliceOp(merged.result, (*[0] * (len(shape) - 1), offset), shape).result)
        offset += shape[-1]
