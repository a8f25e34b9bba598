"""A model that writes to its own tensors or to its inputs, as a pure function of its state.

That function compiles and verifies like any other model.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, cast

import torch
from torch import Tensor

from itc_mlir.importers.torch.copying import WRAPPED, Slot, attributes_of, slots_of, snapshot
from itc_mlir.importers.torch.examples import (
    eager_result,
    run_in_place,
)
from itc_mlir.importers.torch.private import BUFFERS, OpOverload, address_of, pytree, schema_of
from itc_mlir.pytorch.calls import positional_names
from itc_mlir.pytorch.guard.weights import is_plain
from itc_mlir.pytorch.tensors import dense_tensor
from itc_mlir.pytorch.watching import Watcher
from itc_mlir.runtime.signature import by_name
from itc_mlir.runtime.state import KEYWORD, Place, overwrite, tensors_at, writable_at
from itc_mlir.support.errors import InputError, UnsupportedError


@dataclass(frozen=True)
class Writes:
    """What a call writes to."""

    numbers: dict[str, Any]
    """For the path of each part of the state, its tensor's number, or a tuple of numbers."""
    shapes: tuple[tuple[int, ...], ...]
    overwritten: set[int]
    assigned: list[str]
    """The paths that get a new tensor, which leaves the old one as it was."""
    inputs: list[Place]
    parameters: list[str]

    def tensors_in(self, slots: Mapping[str, Slot]) -> list[Tensor]:
        """Two names of one tensor are one."""
        held = pytree.tree_leaves([slots[path][0][slots[path][1]] for path in self.numbers])
        return [*{id(tensor): tensor for tensor in held}.values()]

    def advance(
        self, pure: Callable[[list[Tensor]], Any], slots: Mapping[str, Slot], args: Any, kwargs: Any
    ) -> Any:
        """Run on the state in a model's own slots, and leave the next state there."""
        targets, old = (
            writable_at(self.inputs, self.parameters, args, kwargs),
            self.tensors_in(slots),
        )
        result, written, new = pure([dense_tensor(tensor, "the state") for tensor in old])
        overwrite(targets, written)
        overwrite(*([state[n] for n in self.overwritten] for state in (old, new)))
        for path in self.assigned:
            container, key = slots[path]
            container[key] = pytree.tree_map(new.__getitem__, self.numbers[path])
        return result


@torch.inference_mode(False)
def writes_of(
    model: torch.nn.Module, args: Any, kwargs: Any, known: Collection[str] = ()
) -> Writes:
    """The tensors at the `known` paths are state even if this call only reads them."""
    twin, parameters = snapshot(model, own_tensors=True), positional_names(model)
    args, kwargs = pytree.tree_map_only(Tensor, torch.clone, (args, kwargs))
    held = {
        path: container[key]
        for path, (container, key) in slots_of(twin).items()
        if not isinstance(container, tuple) and _is_state(container[key])
    }
    with _WriteWatcher() as watcher:
        run_in_place(twin, args, kwargs)
    after = attributes_of(twin)
    assigned = [path for path, old in held.items() if after.get(path) is not old]
    state = {
        path: old
        for path, old in held.items()
        if path in known or path in assigned or any(map(watcher.reached, pytree.tree_leaves(old)))
    }
    _require_own_memory(attributes_of(model), [p for p in state if p not in assigned])
    tensors = {id(x): x for x in pytree.tree_leaves(state)}
    numbers = pytree.tree_map(lambda x: [*tensors].index(id(x)), state)
    kept = pytree.tree_leaves([numbers[path] for path in state if path not in assigned])
    inputs, _ = pytree.tree_flatten_with_path(by_name(parameters, args, kwargs))
    return Writes(
        numbers,
        tuple(tuple(x.shape) for x in tensors.values()),
        {n for n, x in enumerate(tensors.values()) if n in kept and watcher.reached(x)},
        assigned,
        [tuple(astuple(cast(Any, key))[0] for key in at) for at, x in inputs if watcher.reached(x)],
        parameters,
    )


class Pure(torch.nn.Module):
    """It takes the state last, and gives `(result, written inputs, next state)`."""

    def __init__(self, model: torch.nn.Module, writes: Writes) -> None:
        super().__init__()
        self.add_module(WRAPPED, twin := snapshot(model))
        self.writes, slots = writes, slots_of(twin)
        self.initial = [x.detach().contiguous().clone() for x in writes.tensors_in(slots)]
        for container, key in map(slots.__getitem__, writes.numbers):
            container[key] = None
        for module in self.modules():
            vars(module)["training"] = False
            # Export takes an assignment to a buffer for a write, even if that is undone.
            buffers = vars(module)[BUFFERS]
            for name in [name for name, buffer in buffers.items() if buffer is None]:
                vars(module)[name] = buffers.pop(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model, writes, given = self.get_submodule(WRAPPED), self.writes, kwargs.pop(KEYWORD)
        copies = {
            id(x): x.clone() for x in tensors_at(writes.inputs, writes.parameters, args, kwargs)
        }
        args, kwargs = pytree.tree_map(lambda x: copies.get(id(x), x), (args, kwargs))
        state, slots = [tensor.clone() for tensor in given], slots_of(model)
        for path, numbers in writes.numbers.items():
            container, key = slots[path]
            container[key] = pytree.tree_map(state.__getitem__, numbers)
        result, slots, following = model(*args, **kwargs), slots_of(model), dict[int, Tensor]()
        for path, numbers in writes.numbers.items():
            container, key = slots.get(path, ({0: None}, 0))
            new, container[key] = pytree.tree_leaves(container[key]), None
            old = [given[number] for number in pytree.tree_leaves(numbers)]
            pairs = zip(pytree.tree_leaves(numbers), new, strict=False)
            if _types(new) != _types(old) or any(
                following.setdefault(n, x) is not x for n, x in pairs
            ):
                raise UnsupportedError(
                    f"the model's state {path!r} changes its shape, its dtype or its ties\n"
                    "hint: keep it in a buffer of one shape, and write to that with copy_()"
                )
        return result, list(copies.values()), [following[n] for n in range(len(state))]


def _require_own_memory(attributes: Mapping[str, Any], state: Collection[str]) -> None:
    """A write to a tensor of the state would also change a view of it."""
    tensors = {path: x for path, x in attributes.items() if isinstance(x, Tensor) and is_plain(x)}
    written = pytree.tree_leaves([attributes.get(path) for path in state])
    owners = {x.untyped_storage(): x for x in written if isinstance(x, Tensor)}
    for path, tensor in tensors.items():
        if owners.get(tensor.untyped_storage(), tensor) is not tensor:
            raise UnsupportedError(f"the model's tensor {path!r} shares memory with its state")


def _types(values: Sequence[Any]) -> list[Any]:
    return [isinstance(x, Tensor) and (x.shape, x.dtype) for x in values]


def _is_state(value: Any) -> bool:
    members = value if type(value) is tuple else [value]
    return bool(members) and all(type(member) is Tensor for member in members)


class _WriteWatcher(Watcher):
    """Notes the memory that ops write to, since a write through `.data` leaves no other sign."""

    def __init__(self) -> None:
        super().__init__()
        self._storages = dict[int, Any]()

    def reached(self, value: Any) -> bool:
        return isinstance(value, Tensor) and address_of(value.untyped_storage()) in self._storages

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        formals = schema_of(func).arguments if isinstance(func, OpOverload) else ()
        for position, formal in enumerate(formals):
            given = args[position] if position < len(args) else (kwargs or {}).get(formal.name)
            for tensor in (
                pytree.tree_leaves(given) if formal.is_write and given is not None else ()
            ):
                self._storages[address_of(tensor.untyped_storage())] = tensor
        return func(*args, **(kwargs or {}))


def with_states(data: Any, pure: Pure, args: Any, kwargs: Any) -> Any:
    """Calibration data as a series of calls, each with the state that the ones before it left."""

    def samples() -> Iterator[tuple[Tensor, ...]]:
        from itc_mlir.transforms.quantization.samples import items_of

        leaves, structure = pytree.tree_flatten((args, kwargs))
        state, count = pure.initial, sum(isinstance(leaf, Tensor) for leaf in leaves)
        for index, item in enumerate(items_of(data)):
            place = f"calibration sample {index}"
            given = [
                dense_tensor(x, place) for x in pytree.tree_leaves(item) if hasattr(x, "shape")
            ]
            if len(sample := (*given, *state)) != count:
                raise InputError(f"{place} must be one call, of {count - len(state)} tensors")
            yield sample
            remaining = iter(sample)
            filled = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            *_, state = eager_result(pure, *pytree.tree_unflatten(filled, structure))

    return None if data is None else samples()
