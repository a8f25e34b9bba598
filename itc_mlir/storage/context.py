"""The dialects that a module may use. Each loads when it is first needed."""

from pkgutil import resolve_name

from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.dialects.builtin import Builtin

from itc_mlir.dialects.itc import ITC
from itc_mlir.dialects.upstream import RemfOp

_UPSTREAM = ("arith", "cf", "func", "linalg", "math", "memref", "scf", "tensor", "vector")


def new_context() -> Context:
    context, upstream = Context(), get_all_dialects()
    context.load_dialect(Builtin)
    context.load_dialect(ITC)
    context.load_op(RemfOp)
    for name in _UPSTREAM:
        context.register_dialect(name, upstream[name])
    context.register_dialect("kernel", lambda: resolve_name("itc_mlir.dialects.kernel:KERNEL"))
    return context
