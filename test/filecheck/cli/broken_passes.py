"""The plugin of debugging.mlir."""

from xdsl.passes import ModulePass

from itc_mlir import plugins
from itc_mlir.dialects.itc import ReluOp


def read_missing_field(op: ReluOp):
    return op.slope


@plugins.module_pass()
class Raises(ModulePass):
    name = "raises"

    def apply(self, ctx, op):
        plugins.apply_rules(op, [read_missing_field])


@plugins.module_pass()
class Corrupts(ModulePass):
    name = "corrupts"

    def apply(self, ctx, op):
        next(inner for inner in op.walk() if isinstance(inner, ReluOp)).operands = []
