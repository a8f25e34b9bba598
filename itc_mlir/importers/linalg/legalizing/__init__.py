"""Legalizing: from whatever other front ends write to the forms that ITC's own lowering gives.

Raising, the interpreter and the general kernel all start from those forms.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from itc_mlir.dialects.calls import inline_calls
from itc_mlir.importers.linalg.legalizing.elementwise import spell_as_nests
from itc_mlir.importers.linalg.legalizing.expansion import expand_scalar_ops
from itc_mlir.importers.linalg.legalizing.indexing import simplify_indexing
from itc_mlir.importers.linalg.legalizing.integers import widen_integers
from itc_mlir.importers.linalg.legalizing.loops import serialize_loops
from itc_mlir.importers.linalg.legalizing.shapes import name_sizes
from itc_mlir.importers.linalg.legalizing.signature import box_scalars, require_known_types
from itc_mlir.transforms.driver import remove_dead_ops


@dataclass(frozen=True)
class LegalizeLinalg(ModulePass):
    """Rewrite other tools' linalg into the forms that ITC runs.

    It names each `?` size, widens integers of odd widths, makes tensors of scalar arguments and
    results, and turns what the vectorizer does not handle into serial loops.
    """

    name = "legalize-linalg"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        inline_calls(op)
        functions = [one for one in op.ops if isinstance(one, FuncOp) and one.body.blocks]
        for step in _STEPS:
            remove_dead_ops(op)
            for function in functions:
                step(function)
        remove_dead_ops(op)


_STEPS = (
    require_known_types,
    box_scalars,
    spell_as_nests,
    widen_integers,
    name_sizes,
    simplify_indexing,
    serialize_loops,
    expand_scalar_ops,
)
