"""The `forward` of one module: native code for each form of call, or else PyTorch."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn import Embedding, Module
from torch.nn.parameter import is_lazy

from itc_mlir.pytorch.accelerating.effects import Rehearsal, firsts_among
from itc_mlir.pytorch.accelerating.fallbacks import (
    AllInPyTorch,
    require_known_leaves,
    require_plain_call,
    require_plain_module,
)
from itc_mlir.pytorch.accelerating.forms import Form, Refusal, compile_form
from itc_mlir.pytorch.accelerating.options import Options
from itc_mlir.pytorch.accelerating.pretrained import is_around_pretrained
from itc_mlir.pytorch.accelerating.sentences import is_pooled
from itc_mlir.pytorch.calls import Arguments, flattened
from itc_mlir.pytorch.guard.model import Guard
from itc_mlir.pytorch.table import Table
from itc_mlir.runtime import Executable
from itc_mlir.runtime.threads import available_cpus, thread_limit
from itc_mlir.support.errors import ExecutionError, InputError, UnsupportedError, as_refusal
from itc_mlir.support.forking import COMPILING, new_lock
from itc_mlir.support.progress import progress

_Forward = Callable[..., Any]
_Found = Refusal | tuple[Form, Any]
"""A form comes with its variant at the call's sizes."""
_MOST_FORMS = 64
_MOST_SHAPES = 8
"""The forms for one kind of call. Past them, the submodules may take the other shapes."""
_LONGEST_CHECK_SECONDS, _MOST_COSTLY_CHECKS = 0.002, 8
_is_compiling = ContextVar("is_compiling", default=False)


@contextmanager
def compiling() -> Iterator[None]:
    """A stand-in that the block meets, as in a closure, is then just its model."""
    with COMPILING, progress("Compiling"):
        reset = _is_compiling.set(True)
        try:
            yield
        finally:
            _is_compiling.reset(reset)


@dataclass
class _Rest:
    """Calls that go to PyTorch without the guard, since they trip it or it costs too much."""

    refusal: Refusal
    calls: int
    left: int

    def goes_on(self) -> bool:
        self.left -= 1
        return self.left >= 0


class Part:
    def __init__(self, module: Module, path: str, options: Options) -> None:
        self.module, self.path, self.options = module, path, options
        self.table = Table[Any](_MOST_FORMS)
        self._guard: Guard | None = None
        self._state, self._turn = set[str](), new_lock()
        """The paths of the tensors that calls write to, and the lock that such a call holds."""
        self._rests, self._costly_checks = dict[Hashable, _Rest](), 0
        """By the kind of call."""

    @cached_property
    def is_compiled(self) -> bool:
        """If not, its Python code runs, and calls its submodules' stand-ins."""
        has_matrices = any(is_lazy(x) or x.dim() > 1 for x in self.module.parameters())
        is_worth = not self.path or (has_matrices and not isinstance(self.module, Embedding))
        return is_worth and not is_around_pretrained(self.module, self.options.model)

    def guard(self) -> Guard:
        """Of the module as it is now. It raises if that cannot be compiled."""
        if self.module.training or (guard := self._guard) is None or not guard.holds():
            self._guard = None
            require_plain_module(self.module)
            with as_refusal():
                guard = self._guard = Guard(self.module, self._state)
        return guard

    def refusing(self) -> AbstractContextManager[None]:
        """Surrounds a compile. Only a fault in the calibration data is the user's to mend."""
        return as_refusal(but=() if self.options.calibration is None else InputError)

    def keep(self, guard: Guard, kind: Hashable, form: Any) -> Guard:
        """File a form that was compiled under `guard`, and give the guard that now names it."""
        # A compile may settle a library's own settings, or find more state. Both change the key.
        if not guard.holds() and guard.changes():
            raise UnsupportedError("it changed while it was being compiled")
        if not self._state <= guard.state_paths:
            self._guard = None
        self.table.add((guard := self.guard()).key(kind), form)
        return guard

    def has_threads_enough(self, executable: Executable) -> bool:
        """Code that was tiled while PyTorch was held to fewer threads cannot use more."""
        is_given, compiled_for = self.options.settings["threads"], executable.program.threads
        return bool(is_given) or compiled_for >= thread_limit() or compiled_for >= self._cpus

    def call(self, whole: _Forward, by_parts: _Forward, args: Any, kwargs: Any) -> Any:
        """`whole` runs all of the module in PyTorch. `by_parts` gives each submodule its chance."""
        if torch.compiler.is_dynamo_compiling() or _is_compiling.get():
            return whole(*args, **kwargs)
        if whole != self.module.forward:  # Another `forward` has taken its place, and calls it.
            return by_parts(*args, **kwargs)
        step = getattr(type(cache := kwargs.get("cache")), "native_step", None)
        if step and not args and (result := step(cache, self, by_parts, kwargs)) is not None:
            return result
        try:
            return self._natively(whole, args, kwargs)
        except UnsupportedError as error:
            reason, is_whole = str(error), isinstance(error, AllInPyTorch)
        with self.options.fallbacks.leaving(self.path, reason):
            if is_whole:
                return whole(*args, **kwargs)
            with torch.no_grad():  # As with native code, the results have no gradients.
                return by_parts(*args, **kwargs)

    @cached_property
    def _cpus(self) -> int:
        return available_cpus()

    def _natively(self, whole: _Forward, args: Any, kwargs: Any) -> Any:
        leaves, structure = flattened(args, kwargs)
        require_plain_call(leaves, self.options.model)
        try:
            call = Arguments.of_leaves(leaves, structure)
        except InputError as error:
            raise AllInPyTorch(str(error)) from error
        require_known_leaves(leaves, self.module)
        kind = call.fixed, firsts_among(leaves), is_pooled(self.module, kwargs)
        if self._rests and (rest := self._rests.get(kind)) and rest.goes_on():
            require_plain_module(self.module)
            raise rest.refusal.error()
        start, known, guard = time.perf_counter(), self._guard, self.guard()
        checked = time.perf_counter()
        if guard.reads_gradient_mode and torch.is_grad_enabled():
            raise AllInPyTorch("its code asks whether gradients are on; call it under no_grad()")
        if (found := self._find(guard, kind, call)) is None:
            with compiling():
                if (found := self._find(guard := self.guard(), kind, call)) is None:
                    if not self.table.is_worth_adding(guard.key(kind)):
                        raise UnsupportedError("it, or the kind of its calls, keeps changing")
                    rehearsal = Rehearsal(guard, whole, args, kwargs)
                    guard, found = self._add(guard, kind, rehearsal)
                    if not rehearsal.can_be_repeated:
                        return self._result_of(rehearsal, found)
        if isinstance(found, Refusal):
            raise found.error()
        form, sized = found
        try:
            with self._turn if form.writes else nullcontext():
                result = form.run(sized, guard, call, args, kwargs)
        except (ExecutionError, InputError) as error:
            # PyTorch then raises what the caller's code expects, if the inputs are at fault.
            raise AllInPyTorch(str(error)) from error
        if guard is known:
            self._weigh_check(kind, checked - start, time.perf_counter() - checked)
        return result

    def _find(self, guard: Guard, kind: Hashable, call: Arguments) -> _Found | None:
        def fit(form: Form | Refusal) -> _Found | None:
            if isinstance(form, Refusal):
                return form if form.shapes in (None, call.shapes()) else None
            is_wide = self.has_threads_enough(form.variant.executable)
            return (form, sized) if is_wide and (sized := form.at(call)) else None

        return self.table.find(guard.key(kind), fit)

    def _add(self, guard: Guard, kind: Hashable, rehearsal: Rehearsal) -> tuple[Guard, _Found]:
        """Compile the module as the rehearsal has left it."""
        call, sibling = rehearsal.example, None
        if rehearsal.is_restless and (rest := self._rests.get(kind)):
            return guard, self._rest(kind, rest.refusal)
        self._rests.pop(kind, None)
        try:
            rehearsal.require_effects_within(self.module)
            if found := self._find(guard := self.guard(), kind, call):
                return guard, found
            siblings = self.table.under(guard.key(kind))
            sibling = next((one for one in siblings if isinstance(one, Form)), None)
            if len(siblings) >= _MOST_SHAPES:
                return guard, Refusal("each new shape of its inputs needs a compile of its own")
            with self.refusing():
                form = compile_form(
                    self.module, rehearsal, self.options, self.path, self._state, sibling
                )
        except UnsupportedError as error:
            form = Refusal(str(error), sibling and call.shapes(), isinstance(error, AllInPyTorch))
            rehearsal.undo_later_draws()
            if rehearsal.is_restless and not sibling:
                return guard, self._rest(kind, form)
        try:
            guard = self.keep(guard, kind, form)
        except UnsupportedError as error:
            form = Refusal(str(error))
        return guard, form if isinstance(form, Refusal) else (form, form.at(call))

    def _result_of(self, rehearsal: Rehearsal, found: _Found) -> Any:
        if not isinstance(found, Refusal):
            return rehearsal.result
        with self.options.fallbacks.leaving(self.path, found.reason):
            return rehearsal.result

    def _weigh_check(self, kind: Hashable, checking: float, running: float) -> None:
        """Weights that cannot be sealed may take far longer to read than a call takes."""
        is_costly = checking > max(_LONGEST_CHECK_SECONDS, 2 * running)
        self._costly_checks = (self._costly_checks + 1) * is_costly
        if self._costly_checks >= _MOST_COSTLY_CHECKS:
            reason = "checking it for changes takes longer than running it, as with shared weights"
            self._rest(kind, Refusal(reason, is_whole=True))

    def _rest(self, kind: Hashable, refusal: Refusal) -> Refusal:
        calls = 4 * last.calls if (last := self._rests.get(kind)) else 1
        self._rests[kind] = _Rest(refusal, calls, calls)
        return refusal
