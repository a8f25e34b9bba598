"""The `dynamic=` option: which axes of a call's tensors should vary."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from itc_mlir.importers.torch.private import pytree
from itc_mlir.support.errors import InputError
from itc_mlir.support.sizes import is_from_data, is_name

Axis = tuple[int, int]
"""The number of a tensor among a call's, and one of its axes."""
_NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class Wish:
    name: str | None = None
    """Axes of one name have one size."""
    required: bool = False
    """Whether it is an error if the axis cannot vary."""
    low: int = 1
    high: int = _NO_LIMIT
    same_as: Axis | None = None
    """An axis that the trace may take to have the same size, as long as both vary."""


Wishes = dict[Axis, Wish]


def wishes_of(dynamic: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Wishes:
    """Each tensor of the call must be an object of its own."""
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if dynamic is False or (dynamic is None and not isinstance(model, ExportedProgram)):
        return {}
    if dynamic is None or (dynamic is True and isinstance(model, ExportedProgram)):
        wishes = _exported_with(model) if len(tensors) == len(_traced_tensors(model)) else {}
    elif dynamic is True:
        wishes = all_axes([x.shape for x in tensors])
    else:
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        found = _in_call(dynamic, model, args, kwargs)
        wishes = {(numbers[id(tensor)], axis): wish for tensor, axis, wish in found}
    return {
        (n, a): wish
        for (n, a), wish in wishes.items()
        if a < tensors[n].dim() and tensors[n].shape[a]
    }


def all_axes(shapes: Sequence[Sequence[int]]) -> Wishes:
    """But for the empty ones, which cannot vary."""
    return {
        (n, axis): Wish()
        for n, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if size
    }


def _traced_tensors(program: ExportedProgram) -> list[torch.Tensor]:
    names = program.graph_signature.user_inputs
    values = (node.meta.get("val") for node in program.graph.nodes if node.name in names)
    return [value for value in values if isinstance(value, torch.Tensor)]


def _exported_with(program: ExportedProgram) -> Wishes:
    """Tracing it again finds which axes are tied, and their ranges."""
    return {
        (number, axis): Wish()
        for number, tensor in enumerate(_traced_tensors(program))
        for axis, extent in enumerate(tensor.shape)
        if isinstance(extent, torch.SymInt) and extent.node.expr.free_symbols
    }


_Found = Iterator[tuple[torch.Tensor, int, Wish]]


def _in_call(dynamic: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Found:
    module = model.module() if isinstance(model, ExportedProgram) else model
    if hasattr(dynamic, "dynamic_shapes"):  # A ShapesCollection or AdditionalInputs.
        dynamic = dynamic.dynamic_shapes(module, args, kwargs)
    signature = inspect.signature(module.forward)
    try:
        named = dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise InputError(f"the model does not take these inputs: {error}") from error
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= named.pop(name, {})
    if isinstance(dynamic, Mapping):
        return _within(dynamic, named, "dynamic")
    if isinstance(dynamic, tuple | list):
        # As in torch.export, `*inputs` is one entry. An entry for each of them works too.
        with suppress(InputError):
            return iter([*_within(dynamic, [*args, *kwargs.values()], "dynamic")])
        return _within(dynamic, [*named.values()], "dynamic")
    raise InputError(f"dynamic must be True, False, a dict or a tuple, not {dynamic!r}")


def _within(spec: Any, value: Any, place: str) -> _Found:
    if spec is None:
        return
    if isinstance(value, torch.Tensor):
        yield from _of_tensor(spec, value, place)
    elif isinstance(spec, Mapping) and isinstance(value, Mapping):
        for key, inner in spec.items():
            if key not in value:
                raise InputError(
                    f"{place} names {key!r}, but the inputs are {', '.join(map(str, value))}"
                )
            yield from _within(inner, value[key], f"{place}[{key!r}]")
    elif isinstance(spec, tuple | list) and isinstance(value, Sequence) and len(spec) == len(value):
        for index, (inner, item) in enumerate(zip(spec, value, strict=True)):
            yield from _within(inner, item, f"{place}[{index}]")
    else:
        raise InputError(
            f"{place} is not arranged like the inputs, or is for one that is no tensor"
        )


def _of_tensor(spec: Any, tensor: torch.Tensor, place: str) -> _Found:
    if isinstance(spec, tuple | list) and len(spec) == tensor.dim():
        spec = dict(enumerate(spec))
    if not isinstance(spec, Mapping):
        raise InputError(f'{place} must be like {{0: "batch"}}, or list all {tensor.dim()} axes')
    for axis, item in spec.items():
        if type(axis) is not int or not -tensor.dim() <= axis < tensor.dim():
            raise InputError(f"{place} names axis {axis!r}, but that input has {tensor.dim()} axes")
        if wish := _wish(item, f"{place}[{axis}]"):
            yield tensor, axis % tensor.dim(), wish


def _wish(item: Any, place: str) -> Wish | None:
    if item is None or type(item) is int or item == Dim.STATIC:
        return None
    if isinstance(item, str):
        if not is_name(item):
            raise InputError(f"{place} must be a name of letters, digits and _, not {item!r}")
        if is_from_data(item):
            raise InputError(f"{place} cannot be {item!r}: such names are for data-dependent sizes")
        return Wish(item, required=True)
    kind = getattr(getattr(item, "type", None), "name", "")
    if not isinstance(item, Dim) and kind not in ("AUTO", "DYNAMIC"):
        raise InputError(f"{place} must be a name, a torch.export.Dim or None, not {item!r}")
    name = getattr(item, "__name__", None)
    low, high = max(1, int(item.min or 1)), int(min(item.max or _NO_LIMIT, _NO_LIMIT))
    return Wish(
        name if is_name(name) and not is_from_data(str(name)) else None, kind != "AUTO", low, high
    )
