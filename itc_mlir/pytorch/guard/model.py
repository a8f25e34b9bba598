"""The guard of a model that goes on living, and may change between any two calls."""

import os
import sys
from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from itc_mlir.importers.torch.copying import slots_of, without_own_hooks
from itc_mlir.importers.torch.private import GLOBAL_HOOKS, attention_kind, pytree
from itc_mlir.pytorch.guard.fingerprint import Fingerprint
from itc_mlir.pytorch.guard.weights import Weights
from itc_mlir.pytorch.table import Key


class Guard:
    """A model as it is now, but for its own hooks, which whoever calls it runs."""

    def __init__(self, model: torch.nn.Module, state: Collection[str] = ()) -> None:
        """`state` has the paths of the tensors that calls write to. Their values do not count."""
        slots = slots_of(model) if state else {}
        self.state_paths = frozenset(state)
        self.state = {path: slots[path] for path in state if path in slots}
        walk = Fingerprint(model, self.state.values())
        own = walk.structure_of(model)
        self.structure = own + walk.structure_of(*_surroundings(model, walk))
        """The digest of all but the weights' memory."""
        self.reads_gradient_mode = "is_grad_enabled" in walk.code.users_names
        self._tripwire, self._tensors = walk.tripwire, walk.tensors
        self.weights = Weights(self._tensors, seal=True)
        slots = [*self.state.values()]
        self._tripwire.on(None, lambda: [torch.get_default_dtype(), *_kinds(slots)])
        self._walk = walk  # It keeps alive the objects that the digest knows by their identity.
        self._model, self._snapshot = model, None

    def key(self, kind: Hashable) -> Key:
        """Of the forms for that kind of call."""
        return Key(self.weights.digest, (self.structure, kind))

    def holds(self) -> bool:
        return self._tripwire.is_intact() and self.has_same_weights()

    def has_same_weights(self) -> bool:
        return self.weights.are_unchanged(self._tensors)

    def snapshot(self) -> torch.nn.Module:
        """Ask for it first while the guard holds."""
        if self._snapshot is None:
            self._snapshot = without_own_hooks(self._model)
        return self._snapshot

    def changes(self) -> list[Any]:
        """The containers, objects and tensors that are no longer as they were."""
        return [*self._tripwire.tripped(), *self.weights.changed(self._tensors)]


def _surroundings(model: torch.nn.Module, walk: Fingerprint) -> list[Any]:
    """What a model may read without naming it in code that the walk follows."""
    walk.tripwire.on_environment(variables := sorted(walk.code.variables))
    found = [torch.get_default_dtype(), *GLOBAL_HOOKS, *map(os.environ.get, variables)]
    found += walk.code.functions_in(torch.nn.functional)
    if modeling := sys.modules.get("transformers.modeling_utils"):
        configs = [vars(one)["config"] for one in model.modules() if "config" in vars(one)]
        if kinds := sorted({str(attention_kind(config)) for config in configs}):

            def attentions() -> list[Any]:
                return [*map(modeling.ALL_ATTENTION_FUNCTIONS.get, kinds)]

            walk.tripwire.on(None, attentions)
            found += attentions()
    return found


def _kinds(slots: list[Any]) -> list[str]:
    """Of each tensor of the state, its type and the first that it is tied to."""
    held = pytree.tree_leaves([container[key] for container, key in slots]) if slots else []
    firsts = [*map(id, held)].index
    return [f"{firsts(id(x))} {isinstance(x, Tensor) and (x.dtype, x.shape)}" for x in held]
