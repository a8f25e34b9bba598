"""Lets a trace read the integers that a model keeps in buffers, such as a layer's padding."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from itc_mlir.importers.torch.copying import snapshot
from itc_mlir.importers.torch.examples import run_in_place
from itc_mlir.importers.torch.private import BUFFERS, pytree, writes_to
from itc_mlir.support.errors import InputError

Settings = dict[tuple[str, str], Tensor]
"""By the path of a module and the name of its buffer."""


def settings_of(model: Module, args: Any, kwargs: Any) -> Settings:
    """The buffers of one integer or truth value that this call neither writes to nor replaces."""
    if not (found := _scalars(model)):
        return {}
    with torch.inference_mode(False):
        before = _scalars(used := snapshot(model, own_tensors=True))
        writes = {at: writes_to(x) for at, x in before.items()}
        try:
            run_in_place(used, *pytree.tree_map_only(Tensor, torch.clone, (args, kwargs)))
        except InputError:
            return {}
    after = _scalars(used)
    return {
        at: found[at]
        for at, x in before.items()
        if after.get(at) is x and writes_to(x) == writes[at] and torch.equal(x, found[at])
    }


def fold(model: Module, settings: Settings) -> None:
    """A trace does not know a buffer's value, but knows that of a tensor made from a number."""
    made = [
        (vars(model.get_submodule(path)), name, tensor.tolist(), tensor.dtype)
        for (path, name), tensor in settings.items()
    ]
    for attributes, name, *_ in made:
        del attributes[BUFFERS][name]

    def make(*_: Any) -> None:
        for attributes, name, value, dtype in made:
            attributes[name] = torch.tensor(value, dtype=dtype)

    def remove(*_: Any) -> None:
        for attributes, name, _value, _dtype in made:
            del attributes[name]

    model.register_forward_pre_hook(make, prepend=True)
    model.register_forward_hook(remove)


def _scalars(model: Module) -> Settings:
    return {
        (path, name): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if buffer.numel() == 1 and not (buffer.is_floating_point() or buffer.is_complex())
        if name != "num_batches_tracked"
    }
