"""Running one pass: whoever watches sees it, and a fault in it is reported with its op."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from itc_mlir.dialects.origin import describe
from itc_mlir.ir.storage import new_context, verify
from itc_mlir.support.errors import FormatError, ItcError, PassError, summary

Watcher = Callable[[str, ModuleOp], AbstractContextManager[None]]
"""Surrounds each pass, given its name. A pass that others make up surrounds those."""

_watcher = ContextVar[Watcher | None]("watcher", default=None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def name_of(step: ModulePass) -> str:
    return getattr(step, "name", type(step).__name__)


def run_pass(module: ModuleOp, step: ModulePass, verified: bool = False) -> None:
    """The result is also verified if the pass is not ITC's own, or if anyone watches."""
    name, watcher = name_of(step), _watcher.get()
    with watcher(name, module) if watcher else nullcontext():
        try:
            step.apply(new_context(), module)
        except (ItcError, MemoryError, Warning):
            raise
        except Exception as error:
            raise _failure(name, error) from error
        try:
            if verified or watcher or not type(step).__module__.startswith("itc_mlir."):
                verify(module)
        except FormatError as error:
            raise PassError(f"the module is invalid after pass {name}: {error}") from error


def _failure(name: str, error: Exception) -> PassError:
    """The op at fault is the one that the innermost frame holds, as `op` if it has several."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    held = (x for f in reversed(frames) for x in (f.f_locals.get("op"), *f.f_locals.values()))
    placed = (x for x in held if isinstance(x, Operation) and getattr(x, "parent", None))
    place = next((f" on {describe(op)}" for op in placed), "")
    trace = "".join(traceback.format_exception(error))
    return PassError(f"pass {name} failed{place}: {type(error).__name__}: {summary(error)}", trace)
