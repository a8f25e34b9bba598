"""The first half of the default pipeline."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from itc_mlir.dialects.calls import inline_calls
from itc_mlir.support import extensions
from itc_mlir.transforms import canonicalize, recognize
from itc_mlir.transforms.batch_norm import expand_batch_norm, fold_batch_norm
from itc_mlir.transforms.constant_folding import fold_constant
from itc_mlir.transforms.cse import Cse
from itc_mlir.transforms.driver import apply_rules
from itc_mlir.transforms.projections import MergeProjections
from itc_mlir.transforms.running import run_pass


@dataclass(frozen=True)
class Simplify(ModulePass):
    """Everything before fusion, and before quantization where there is any.

    Canonicalizes, folds constants and batch norms, merges identical ops, recognizes patterns and
    merges projections. A batch norm that cannot fold becomes a product and a sum.
    """

    name = "simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        simplify_without_merging(ctx, op)
        run_pass(op, MergeProjections())


def simplify_without_merging(ctx: Context, op: ModuleOp) -> None:
    inline_calls(op)
    for kind in extensions.PASSES_WHEN_COMPILING.values():
        run_pass(op, kind())
    # Batch norms go first, while a 3-D convolution is still next to its own.
    apply_rules(op, [fold_batch_norm], remarks=False)
    # Folding waits, so that a weight that is transposed twice is never copied.
    apply_rules(op, canonicalize.RULES)
    run_pass(op, Cse())
    rules = [*canonicalize.RULES, fold_constant, fold_batch_norm]
    apply_rules(op, rules)
    run_pass(op, Cse())
    apply_rules(op, [*rules, *recognize.RULES, expand_batch_norm])
    run_pass(op, Cse())
