"""Finds what a call does beside giving its result, which native code would leave undone."""

from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from itc_mlir.importers.torch.copying import attributes_of, slots_of, snapshot
from itc_mlir.importers.torch.examples import other_values, run_in_place
from itc_mlir.importers.torch.private import pytree
from itc_mlir.importers.torch.probes import at_sizes, smallest
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.pytorch.guard.model import Guard
from itc_mlir.pytorch.guard.weights import is_plain
from itc_mlir.runtime import Executable
from itc_mlir.support.errors import InputError, UnsupportedError

_VALUES = Tensor | int | float | str


class Rehearsal:
    """A call that needs a compile first runs on the model itself, in PyTorch.

    Whatever that run does has then been done exactly once, and the guard shows what it was.
    """

    def __init__(
        self, guard: Guard, call: Arguments, given: list[Any], run: Callable[[], Any]
    ) -> None:
        """`given` are the caller's own leaves of `call`."""
        self.example = call.cloned()
        random = torch.get_rng_state()
        with torch.no_grad():
            self.result = run()
        self._random = torch.get_rng_state()
        self._has_drawn = not torch.equal(random, self._random)
        self.changes = guard.changes()
        pairs = zip(given, self.example.leaves, strict=True)
        is_written = any(isinstance(x, Tensor) and not _is_equal(x, old) for x, old in pairs)
        self.can_be_repeated = not (self.changes or guard.state or is_written or self._has_drawn)

    def undo_later_draws(self) -> None:
        """Those of a compile that was refused, so that a seed gives the numbers that it would."""
        if self._has_drawn:
            torch.set_rng_state(self._random)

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


def _set_by(model: Module, call: tuple[Any, Any]) -> list[str]:
    """The attributes that hold other values after that call."""
    before = attributes_of(twin := snapshot(model, own_tensors=True))
    with suppress(InputError):
        run_in_place(twin, *pytree.tree_map_only(Tensor, torch.clone, call))
    after = attributes_of(twin).items()
    return [
        path for path, x in after if isinstance(x, _VALUES) and not _is_equal(x, before.get(path))
    ]


def _is_equal(new: Any, old: Any) -> bool:
    if new is old or not (isinstance(new, Tensor) and isinstance(old, Tensor)):
        return new is old or (type(new) is type(old) and new == old)
    is_alike = is_plain(new) and is_plain(old) and (new.shape, new.dtype) == (old.shape, old.dtype)
    return is_alike and bool(((new == old) | ((new != new) & (old != old))).all())
