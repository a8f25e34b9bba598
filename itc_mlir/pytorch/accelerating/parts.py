"""The `forward` of one module: native code for each form of call, or else PyTorch."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import torch
from torch.nn import Embedding, Module

from itc_mlir.pytorch.accelerating.effects import Rehearsal
from itc_mlir.pytorch.accelerating.fallbacks import (
    AllInPyTorch,
    require_known_leaves,
    require_plain_call,
    require_plain_module,
)
from itc_mlir.pytorch.accelerating.forms import Form, Refusal, compile_form
from itc_mlir.pytorch.accelerating.options import Options
from itc_mlir.pytorch.accelerating.pretrained import is_around_pretrained
from itc_mlir.pytorch.calls import Arguments, flattened
from itc_mlir.pytorch.guard.model import Guard
from itc_mlir.pytorch.table import Table
from itc_mlir.runtime import Executable
from itc_mlir.runtime.threads import available_cpus, thread_limit
from itc_mlir.support.errors import ExecutionError, InputError, UnsupportedError, as_refusal
from itc_mlir.support.forking import COMPILING, new_lock

_Forward = Callable[..., Any]
_Found = Refusal | tuple[Form, Any]
"""A form comes with its variant at the call's sizes."""
_MOST_FORMS = 64
_is_compiling = ContextVar("is_compiling", default=False)


@contextmanager
def compiling() -> Iterator[None]:
    """A stand-in that the block meets, as in a closure, is then just its model."""
    with COMPILING:
        reset = _is_compiling.set(True)
        try:
            yield
        finally:
            _is_compiling.reset(reset)


class Part:
    def __init__(self, module: Module, path: str, options: Options) -> None:
        self.module, self.path, self.options = module, path, options
        self.table = Table[Any](_MOST_FORMS)
        self._guard: Guard | None = None
        self._state, self._turn = set[str](), new_lock()
        """The paths of the tensors that calls write to, and the lock that such a call holds."""
        self._restless = dict[Hashable, str]()
        """The refused kinds of call that change what the guard sees, so that no key comes twice."""

    @cached_property
    def is_compiled(self) -> bool:
        """If not, its Python code runs, and calls its submodules' stand-ins."""
        has_matrices = any(weight.dim() > 1 for weight in self.module.parameters())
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
        if step and not args and (result := step(cache, self, kwargs)) is not None:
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
        require_plain_call(leaves)
        try:
            call = Arguments.of_leaves(leaves, structure)
        except InputError as error:
            raise AllInPyTorch(str(error)) from error
        require_known_leaves(leaves, self.module)
        if self._restless and (reason := self._restless.get(call.fixed)):
            require_plain_module(self.module)
            raise UnsupportedError(reason)
        if (found := self._find(guard := self.guard(), call)) is None:
            with compiling():
                if (found := self._find(guard := self.guard(), call)) is None:
                    if not self.table.is_worth_adding(guard.key(call.fixed)):
                        raise UnsupportedError("it, or the kind of its calls, keeps changing")
                    rehearsal = Rehearsal(guard, call, leaves, partial(whole, *args, **kwargs))
                    guard, found = self._add(guard, rehearsal)
                    if isinstance(found, Refusal) and not rehearsal.can_be_repeated:
                        with self.options.fallbacks.leaving(self.path, found.reason):
                            return rehearsal.result
                    if not isinstance(found, Refusal) and found[0].writes:
                        return rehearsal.result
        if isinstance(found, Refusal):
            raise UnsupportedError(found.reason)
        form, sized = found
        try:
            with self._turn if form.writes else nullcontext():
                return form.run(sized, guard, call, args, kwargs)
        except (ExecutionError, InputError) as error:
            # PyTorch then raises what the caller's code expects, if the inputs are at fault.
            raise AllInPyTorch(str(error)) from error

    def _find(self, guard: Guard, call: Arguments) -> _Found | None:
        def fit(form: Form | Refusal) -> _Found | None:
            if isinstance(form, Refusal):
                return form if form.shapes in (None, call.shapes()) else None
            is_wide = self.has_threads_enough(form.variant.executable)
            return (form, sized) if is_wide and (sized := form.at(call)) else None

        return self.table.find(guard.key(call.fixed), fit)

    def _add(self, guard: Guard, rehearsal: Rehearsal) -> tuple[Guard, _Found]:
        """Compile the module as the rehearsal has left it."""
        call, sibling = rehearsal.example, None
        try:
            rehearsal.require_effects_within(self.module)
            if found := self._find(guard := self.guard(), call):
                return guard, found
            siblings = self.table.under(guard.key(call.fixed))
            sibling = next((one for one in siblings if isinstance(one, Form)), None)
            with self.refusing():
                form = compile_form(
                    self.module, rehearsal, self.options, self.path, self._state, sibling
                )
        except UnsupportedError as error:
            form = Refusal(str(error), sibling and call.shapes())
            rehearsal.undo_later_draws()
            if rehearsal.changes and not sibling:
                self._restless[call.fixed] = form.reason
                return guard, form
        try:
            guard = self.keep(guard, call.fixed, form)
        except UnsupportedError as error:
            form = Refusal(str(error))
        return guard, form if isinstance(form, Refusal) else (form, form.at(call))
