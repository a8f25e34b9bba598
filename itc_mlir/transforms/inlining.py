"""The `inline` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from itc_mlir.dialects.calls import inline_calls


@dataclass(frozen=True)
class Inline(ModulePass):
    """Replace each `func.call` by the body of its callee, and erase unused private callees.

    Calls of recursive and external functions stay. Fusion, `simplify` and lowering inline first.
    """

    name = "inline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        inline_calls(op)
