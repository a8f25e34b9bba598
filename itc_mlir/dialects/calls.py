"""Replaces each `func.call` by the body of its callee."""

from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from xdsl.dialects.builtin import ModuleOp, StringAttr, UnknownLoc
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.rewriter import Rewriter

from itc_mlir.dialects.origin import describe
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.limits import MOST_INLINED_OPS


def inline_calls(module: ModuleOp) -> None:
    """Calls of recursive and external functions stay. A private callee goes once it is unused."""
    for inner in module.ops:
        if isinstance(inner, ModuleOp):
            inline_calls(inner)
    functions = [op for op in module.ops if isinstance(op, FuncOp) and len(op.body.blocks) == 1]
    if len(functions) < 2:
        return
    named = {op.sym_name.data: op for op in functions}
    calls = {
        function: {
            op: named[op.callee.string_value()]
            for op in function.walk()
            if isinstance(op, CallOp) and op.callee.string_value() in named
        }
        for function in functions
    }
    sizes = _inlined_sizes(calls)
    for function in dict.fromkeys([*sizes, *functions]):
        for call, callee in calls[function].items():
            if callee in sizes:
                _inline(call, callee)
    for callee in {callee for made in calls.values() for callee in made.values()} & sizes.keys():
        if callee.sym_visibility == StringAttr("private") and callee.sym_name.data != "main":
            Rewriter.erase_op(callee)


def _inlined_sizes(calls: dict[FuncOp, dict[CallOp, FuncOp]]) -> dict[FuncOp, int]:
    """For the functions that reach no recursion, callees first, their ops after inlining."""
    sorter = TopologicalSorter({function: made.values() for function, made in calls.items()})
    with suppress(CycleError):
        sorter.prepare()
    sizes, added = dict[FuncOp, int](), 0
    while ready := sorter.get_ready():
        for function in ready:
            copied = sum(sizes[callee] for callee in calls[function].values())
            sizes[function], added = sum(1 for _ in function.walk()) + copied, added + copied
            if added > MOST_INLINED_OPS:
                limit = f"the limit of {MOST_INLINED_OPS:,} ops"
                raise UnsupportedError(f"{describe(function)}: inlining its calls passes {limit}")
        sorter.done(*ready)
    return sizes


def _inline(call: CallOp, callee: FuncOp) -> None:
    values = dict(zip(callee.args, call.operands, strict=True))
    *ops, terminator = callee.body.ops
    copies = [op.clone(values) for op in ops]  # pyright: ignore[reportArgumentType]
    for copy in copies:
        if isinstance(copy.location, UnknownLoc):
            copy.location = call.location
    Rewriter.replace_op(call, copies, [values[x] for x in terminator.operands])  # pyright: ignore[reportArgumentType]
