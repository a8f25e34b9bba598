"""The linalg dialect, with the named ops that xDSL lacks or defines wrongly.

A named op is a `linalg.generic` whose indexing maps and body follow from its name. The interpreter
and raising see only those, so they need no case for any name.
"""

from xdsl.dialects.linalg import Linalg
from xdsl.ir import Dialect

from itc_mlir.dialects.structured.functions import ElementwiseKindAttr, TypeFnAttr
from itc_mlir.dialects.structured.named import NAMES, named_class, named_op
from itc_mlir.dialects.structured.nests import StructuredOp, loop_extents, reduced_loops
from itc_mlir.dialects.structured.payloads import BroadcastOp, MapOp, ReduceOp, TransposeOp
from itc_mlir.dialects.structured.softmax import SoftmaxOp

__all__ = [
    "NAMES",
    "SoftmaxOp",
    "StructuredOp",
    "TransposeOp",
    "linalg_dialect",
    "loop_extents",
    "named_class",
    "named_op",
    "reduced_loops",
]


def linalg_dialect() -> Dialect:
    ours = (*map(named_class, NAMES), BroadcastOp, MapOp, ReduceOp, SoftmaxOp, TransposeOp)
    ops = {op.name: op for op in (*Linalg.operations, *ours)}
    return Dialect("linalg", [*ops.values()], [*Linalg.attributes, ElementwiseKindAttr, TypeFnAttr])
