"""The dialects that a module may use. Each loads when it is first needed."""

from pkgutil import resolve_name

from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.dialects.builtin import Builtin

from itc_mlir.dialects.itc import ITC
from itc_mlir.dialects.upstream import MISSING_OPS
from itc_mlir.support import extensions

_UPSTREAM = (
    "affine",
    "arith",
    "cf",
    "func",
    "math",
    "memref",
    "ml_program",
    "scf",
    "tensor",
    "vector",
)
_OURS = {
    "kernel": lambda: resolve_name("itc_mlir.dialects.kernel:KERNEL"),
    "linalg": lambda: resolve_name("itc_mlir.dialects.structured:linalg_dialect")(),
}
DIALECTS = ("builtin", "itc", *_OURS, *_UPSTREAM)


def new_context(allow_unregistered: bool = False) -> Context:
    context, upstream = Context(allow_unregistered), get_all_dialects()
    context.load_dialect(Builtin)
    context.load_dialect(ITC)
    extensions.load_installed()
    for op in (*MISSING_OPS, *extensions.OPS.values()):
        context.load_op(op)
    for name in _UPSTREAM:
        context.register_dialect(name, upstream[name])
    for name, load in _OURS.items():
        context.register_dialect(name, load)
    return context
