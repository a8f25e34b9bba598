"""A PyTorch model that writes to its own tensors or to its inputs.

It is wrapped as a pure function of its state, which compiles and verifies like any other model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.model import CompiledModel
from itc_mlir.compiler.quantization import Quantization
from itc_mlir.importers.torch.copying import WRAPPED, attributes_of, slots_of, stand_in
from itc_mlir.importers.torch.dynamic import wishes_of
from itc_mlir.importers.torch.examples import (
    eager_result,
    example_call,
    example_inputs,
    run_in_place,
)
from itc_mlir.pytorch.calls import positional_names
from itc_mlir.pytorch.tensors import dense_tensor
from itc_mlir.pytorch.torch_model import CompiledTorchModel
from itc_mlir.pytorch.variant_building import eager_module
from itc_mlir.pytorch.watching import Watcher
from itc_mlir.runtime.state import KEYWORD, Place, State, named_arguments, tensors_at
from itc_mlir.support.arrays import as_array
from itc_mlir.support.errors import InputError, UnsupportedError
from itc_mlir.transforms.quantization.samples import items_of


class StatefulModel(CompiledModel):
    def __init__(
        self,
        model: Any,
        args: Any,
        kwargs: Any,
        driver: Driver,
        verify: bool,
        dynamic: Any,
        recipe: Any,
        calibration: Any,
    ) -> None:
        args, kwargs = example_inputs(*example_call(model, args, kwargs))
        wishes, module = wishes_of(dynamic, model, args, kwargs), eager_module(model)
        pure = _Pure(module, *_written_by(module, args, kwargs))
        kwargs[KEYWORD] = pure.initial
        if recipe is not None:
            samples = _with_states(calibration, pure, args, kwargs)
            driver = replace(driver, quantization=Quantization(recipe, samples))
        self._pure = CompiledTorchModel(pure, args, kwargs, driver, verify, dynamic, wishes)
        super().__init__(self._pure.executable, self._pure.quantization)
        initial = list(map(as_array, pure.initial))
        self._state = State(positional_names(module), pure.written, initial, initial)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        assert self._state
        return self._state.advance(self._pure, args, kwargs)

    def _saved_variants(self) -> list[Any]:
        return self._pure._saved_variants()


class _Pure(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, paths: Sequence[str], written: list[Place]) -> None:
        super().__init__()
        self.add_module(WRAPPED, twin := stand_in(model))
        self.paths, self.written, self.names = paths, written, positional_names(model)
        held = attributes_of(twin)
        # Two names of one tensor stay one.
        tensors = {id(x): x for x in pytree.tree_leaves([held[path] for path in paths])}
        self.initial = [tensor.detach().contiguous().clone() for tensor in tensors.values()]
        numbers = {key: number for number, key in enumerate(tensors)}
        self.numbers = [pytree.tree_map(lambda x: numbers[id(x)], held[path]) for path in paths]
        for container, key in map(slots_of(twin).__getitem__, paths):
            container[key] = None
        for module in self.modules():
            vars(module)["training"] = False
            # Export takes an assignment to a buffer for a write, even if that is undone.
            for name in [name for name, buffer in module._buffers.items() if buffer is None]:
                vars(module)[name] = module._buffers.pop(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model, given = self.get_submodule(WRAPPED), kwargs.pop(KEYWORD)
        copies = {id(x): x.clone() for x in tensors_at(self.written, self.names, args, kwargs)}
        args, kwargs = pytree.tree_map(lambda x: copies.get(id(x), x), (args, kwargs))
        state, slots = [tensor.clone() for tensor in given], slots_of(model)
        for path, numbers in zip(self.paths, self.numbers, strict=True):
            container, key = slots[path]
            container[key] = pytree.tree_map(state.__getitem__, numbers)
        result, slots, following = model(*args, **kwargs), slots_of(model), dict[int, Tensor]()
        for path, numbers in zip(self.paths, self.numbers, strict=True):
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


def _types(values: Sequence[Any]) -> list[Any]:
    return [isinstance(x, Tensor) and (x.shape, x.dtype) for x in values]


@torch.inference_mode(False)
def _written_by(model: torch.nn.Module, args: Any, kwargs: Any) -> tuple[list[str], list[Place]]:
    """The paths of the model's own tensors that a call changes, and the places of such inputs."""
    twin = stand_in(model, own_tensors=True)
    args, kwargs = pytree.tree_map_only(Tensor, torch.clone, (args, kwargs))
    held = {
        path: container[key]
        for path, (container, key) in slots_of(twin).items()
        if not isinstance(container, tuple) and _is_state(container[key])
    }
    with _Writes() as writes:
        run_in_place(twin, args, kwargs)
    after = attributes_of(twin)
    paths = [
        path
        for path, old in held.items()
        if after.get(path) is not old or any(map(writes.reached, pytree.tree_leaves(old)))
    ]
    inputs, _ = pytree.tree_flatten_with_path(
        named_arguments(positional_names(model), args, kwargs)
    )
    places = [
        tuple(astuple(cast(Any, step))[0] for step in steps)
        for steps, x in inputs
        if writes.reached(x)
    ]
    return paths, places


def _is_state(value: Any) -> bool:
    members = value if type(value) is tuple else [value]
    return bool(members) and all(type(member) is Tensor for member in members)


class _Writes(Watcher):
    """Notes the memory that ops write to, since a write through `.data` leaves no other sign."""

    def __init__(self) -> None:
        super().__init__()
        self._storages = dict[int, Any]()

    def reached(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.untyped_storage()._cdata in self._storages

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        formals = func._schema.arguments if hasattr(func, "_schema") else ()
        for position, formal in enumerate(formals):
            given = args[position] if position < len(args) else (kwargs or {}).get(formal.name)
            for tensor in (
                pytree.tree_leaves(given) if formal.is_write and given is not None else ()
            ):
                self._storages[tensor.untyped_storage()._cdata] = tensor
        return func(*args, **(kwargs or {}))


def _with_states(data: Any, pure: _Pure, args: Any, kwargs: Any) -> Any:
    """Calibration data as a series of calls, each with the state that the ones before it left."""

    def samples() -> Iterator[tuple[Tensor, ...]]:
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
