"""Finds what a call does beside giving its result, which native code would leave undone."""

import pickle
import random
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from itc_mlir.importers.torch.copying import attributes_of, slots_of, snapshot
from itc_mlir.importers.torch.examples import other_values, run_in_place
from itc_mlir.importers.torch.private import pytree
from itc_mlir.importers.torch.probes import at_sizes, smallest
from itc_mlir.pytorch.calls import Arguments, flattened
from itc_mlir.pytorch.guard.model import Guard
from itc_mlir.pytorch.guard.weights import is_plain
from itc_mlir.pytorch.verification import verify_call
from itc_mlir.runtime import Executable
from itc_mlir.support.errors import InputError, UnsupportedError

_VALUES = Tensor | int | float | str | Module


class Rehearsal:
    """A call that needs a compile first runs on the model itself, in PyTorch.

    Whatever that run does has then been done exactly once, and the guard shows what it was.
    """

    def __init__(self, guard: Guard, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        given, structure = flattened(args, kwargs)
        self.example = Arguments.of_leaves(given, structure).cloned()
        drawn, drawn_outside = torch.get_rng_state(), _generators_outside_torch()
        with torch.no_grad():
            start, self.result = time.perf_counter(), forward(*args, **kwargs)
        self.seconds, self._random = time.perf_counter() - start, torch.get_rng_state()
        self._has_drawn, self.changes = not torch.equal(drawn, self._random), guard.changes()
        self._firsts = firsts_among(given)
        self._obstacle, (after, structure_after) = None, flattened(args, kwargs)
        if structure_after.key != structure.key or not all(map(is_, after, given)):
            self._obstacle = "changes a container that it is given"
        if _generators_outside_torch() != drawn_outside:
            self._obstacle = "draws random numbers"
        pairs = zip(given, self.example.leaves, strict=True)
        is_written = any(isinstance(x, Tensor) and not _is_equal(x, old) for x, old in pairs)
        self.is_restless = bool(self.changes or self._obstacle)
        self.can_be_repeated = not (
            self.is_restless or guard.state or is_written or self._has_drawn
        )

    def require_effects_within(self, model: Module) -> None:
        """A compile runs snapshots, which share their parameters and all outside the model."""
        slots = slots_of(model).values() if self.changes else ()
        held = (container[key] for container, key in slots)
        own = {id(container) for container, _ in slots}
        own |= {
            id(x) for x in held if isinstance(x, dict | list | set | deque) or type(x) is Tensor
        }
        for changed in self.changes:
            if id(changed) not in own:
                what = "a parameter" if isinstance(changed, Parameter) else "something outside it"
                raise UnsupportedError(f"its forward changes {what}")
        if self._obstacle:
            raise UnsupportedError(f"its forward {self._obstacle}")

    def require_no_matter_of_identity(self, model: Module) -> None:
        """A trace takes one tensor that is given twice for two."""
        if self._firsts and self.can_be_repeated:
            args, kwargs = self._with_twins()
            verify_call(model, self.example, run_in_place(snapshot(model, True), args, kwargs))

    def _with_twins(self) -> tuple[Any, Any]:
        leaves = self.example.cloned().leaves
        return self.example.structure.spec.unflatten([leaves[n] for n in self._firsts])

    def undo_later_draws(self) -> None:
        """Those of a compile that was refused, so that a seed gives the numbers that it would."""
        if self._has_drawn:
            torch.set_rng_state(self._random)

    def require_no_lost_attribute(
        self, model: Module, executable: Executable, state: Collection[str]
    ) -> None:
        """Of the attributes that a call sets, a table that it builds once is no loss."""
        call, axes, lost = self.example.unflattened(), executable.program.axes, list[str]()
        if self.changes:
            lost += _set_by(model, pytree.tree_map_only(Tensor, other_values, call))
        if axes:
            shapes = [spec.shape for spec in executable.inputs]
            by_size = _set_by(
                model, at_sizes(call, shapes, smallest(axes, axes.example, axes.example))
            )
            lost += [path for path in by_size if "._" not in f".{path}" and "cache" not in path]
        within_state = tuple(f"{path}." for path in state)
        if lost := [path for path in lost if not f"{path}.".startswith(within_state)]:
            raise UnsupportedError(f"its forward sets the attribute {lost[0]!r}")


def firsts_among(leaves: list[Any]) -> tuple[int, ...]:
    """For each leaf, the first that is the same tensor. It is empty if no tensor comes twice."""
    ids = [id(x) if isinstance(x, Tensor) else -n for n, x in enumerate(leaves)]
    return () if len({*ids}) == len(ids) else tuple(map(ids.index, ids))


def _generators_outside_torch() -> tuple[Any, bytes]:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _set_by(model: Module, call: tuple[Any, Any]) -> list[str]:
    """The attributes that hold other values after that call, or are gone."""
    before = attributes_of(twin := snapshot(model, own_tensors=True))
    with suppress(InputError):
        run_in_place(twin, *pytree.tree_map_only(Tensor, torch.clone, call))
    after = attributes_of(twin)
    pairs = {path: (after.get(path, ...), before.get(path, ...)) for path in before | after}
    return [
        path
        for path, (new, old) in pairs.items()
        if (isinstance(new, _VALUES) or isinstance(old, _VALUES)) and not _is_equal(new, old)
    ]


def _is_equal(new: Any, old: Any) -> bool:
    if new is old or not (isinstance(new, Tensor) and isinstance(old, Tensor)):
        return new is old or (type(new) is type(old) and new == old)
    is_alike = is_plain(new) and is_plain(old) and (new.shape, new.dtype) == (old.shape, old.dtype)
    return is_alike and bool(((new == old) | ((new != new) & (old != old))).all())
