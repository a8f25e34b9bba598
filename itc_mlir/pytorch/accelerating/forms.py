"""What an accelerated module's table holds: native code for some calls, or why there is none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.nn import Module

from itc_mlir.compiler.quantization import Quantization
from itc_mlir.importers.torch.copying import snapshot, without_own_hooks
from itc_mlir.importers.torch.dynamic import Wish, Wishes, all_axes
from itc_mlir.importers.torch.private import pytree
from itc_mlir.pytorch.accelerating.effects import Rehearsal
from itc_mlir.pytorch.accelerating.fallbacks import AllInPyTorch, is_cache
from itc_mlir.pytorch.accelerating.options import Options
from itc_mlir.pytorch.accelerating.race import require_no_slower
from itc_mlir.pytorch.accelerating.sentences import WithoutPadding, is_pooled
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.pytorch.guard.model import Guard
from itc_mlir.pytorch.pure import Pure, Writes, with_states, writes_of
from itc_mlir.pytorch.variant import SizedVariant, Variant
from itc_mlir.pytorch.variant_building import VariantBuilder
from itc_mlir.runtime.state import KEYWORD
from itc_mlir.support.errors import StateError, UnsupportedError

_MOST_COLOURS = 4


@dataclass(frozen=True)
class Refusal:
    reason: str
    shapes: Any = None
    """Those of the calls that it is for, unless it is for all."""
    is_whole: bool = False
    """Whether the submodules are left to PyTorch too."""

    def error(self) -> UnsupportedError:
        return (AllInPyTorch if self.is_whole else UnsupportedError)(self.reason)


@dataclass(frozen=True)
class Form:
    variant: Variant
    builder: VariantBuilder
    """It has the quantization plan, for a variant of other shapes."""
    writes: Writes | None
    has_caches: bool

    def at(self, call: Arguments) -> SizedVariant | None:
        return self.variant.serving(call.shapes() + (self.writes.shapes if self.writes else ()))

    def run(
        self, sized: SizedVariant, guard: Guard, call: Arguments, args: Any, kwargs: Any
    ) -> Any:
        def compute(state: Sequence[Any] = ()) -> Any:
            addresses = call.addresses() + [tensor.data_ptr() for tensor in state]
            return self.variant.structured(sized.run(addresses))

        result = (
            self.writes.advance(compute, guard.state, args, kwargs) if self.writes else compute()
        )
        if not self.has_caches:
            return result
        from itc_mlir.pytorch.accelerating.caches import with_deferred_caches

        return with_deferred_caches(result, guard, call)


def compile_form(
    module: Module,
    rehearsal: Rehearsal,
    options: Options,
    path: str,
    state: set[str],
    sibling: Form | None,
) -> Form:
    """The paths of tensors that the call turns out to write to are added to `state`."""
    model, example = without_own_hooks(module), rehearsal.example
    rehearsal.require_no_matter_of_identity(model)
    has_caches = any(map(is_cache, pytree.tree_leaves(rehearsal.result, is_cache)))
    recipe = None if sibling else options.recipe_for(path)
    data = recipe and options.calibration_for(path, example)

    def compiled(traced: Module, call: Arguments, data: Any, writes: Writes | None) -> Form:
        if not writes and is_pooled(module, call.unflattened()[1]):
            traced = WithoutPadding(traced)
        if has_caches:
            from itc_mlir.pytorch.accelerating.caches import WithoutCaches

            traced = WithoutCaches(traced)
        quantization = recipe and Quantization(recipe, data)
        builder = (
            sibling.builder
            if sibling
            else VariantBuilder(options.driver(quantization=quantization))
        )
        variant = builder.general(traced, call, _wishes(example, is_first=not sibling))
        rehearsal.require_no_lost_attribute(model, variant.executable, state)
        require_no_slower(partial(variant.run, call), _eager(traced, call), rehearsal.seconds)
        return Form(variant, builder, writes, has_caches)

    try:
        if not state:
            return compiled(model, example, data, None)
    except StateError:
        pass
    args, kwargs = example.unflattened()
    pure = Pure(model, writes := writes_of(model, args, kwargs, state))
    if has_caches and writes.numbers:
        raise StateError("it keeps state, and gives a key-value cache too")
    state.update(writes.numbers)
    kwargs |= {KEYWORD: pure.initial}
    return compiled(pure, Arguments.of(args, kwargs), with_states(data, pure, args, kwargs), writes)


def _eager(model: Module, call: Arguments) -> Callable[[], Any]:
    """A plain call of a copy, which only the first use makes."""
    copied = cache(lambda: (snapshot(model, own_tensors=True), *call.cloned().unflattened()))

    @torch.no_grad()
    def run() -> Any:
        twin, args, kwargs = copied()
        return twin(*args, **kwargs)

    return run


def _wishes(call: Arguments, is_first: bool) -> Wishes:
    """The first compile assumes what most calls have: one batch, and images that are resized alike.

    That trace is much quicker. A call that breaks the assumption compiles again, without it.
    """
    wishes, tensors = all_axes(call.shapes()), call.tensors()
    for n, x in enumerate(tensors if is_first else ()):
        if x.dim() > 3 and x.is_floating_point() and x.shape[1] <= _MOST_COLOURS:
            wishes = {axis: wish for axis, wish in wishes.items() if axis[0] != n or not axis[1]}
        if n and (n, 0) in wishes and x.shape[:1] == tensors[0].shape[:1]:
            wishes[n, 0] = Wish(same_as=(0, 0))
    return wishes
