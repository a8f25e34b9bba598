"""Makes the copy, and decides which of its modules are compiled by themselves."""

import copy
import sys
from typing import TYPE_CHECKING, Any, TypeVar

from torch.nn import Embedding, Module, Parameter

from itc_mlir.pytorch.accelerating.options import Options
from itc_mlir.pytorch.accelerating.parts import Part
from itc_mlir.pytorch.accelerating.patching import bare
from itc_mlir.support.errors import InputError

if TYPE_CHECKING:
    from itc_mlir.transforms.quantization.recipe import RecipeLike

_Model = TypeVar("_Model", bound=Module)


def accelerate(
    model: _Model,
    quantize: "RecipeLike | None" = None,
    calibration: Any = None,
    threads: int | None = None,
) -> _Model:
    """A stand-in for `model`, of the same class, which runs as native code. `model` is not changed.

    It compiles at its first call, for all shapes, and checks the result against eager PyTorch. What
    cannot be compiled runs in PyTorch, with a warning. `generate` is transformers' own.

    `quantize` is a preset such as "w8a8-dynamic", a Recipe or a recipe file's path. `calibration`
    is an iterable of the model's inputs, or of texts if the model has `encode` or `predict`.
    """
    if not isinstance(model, Module):
        raise InputError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    twin = bare(model)
    _own_parameters(twin)
    options = Options.checked(twin, quantize, calibration, threads)
    is_inside = set[Module]()
    for path, module in twin.named_modules():
        if _is_pretrained(module):
            is_inside.update(module.modules())
        # Code around a model of transformers, such as a SentenceTransformer's, stays in Python.
        is_wrapper = module not in is_inside and any(map(_is_pretrained, module.modules()))
        if not is_wrapper and (not path or _has_matrices(module)) and "forward" not in vars(module):
            Part(path, options).attach_to(module)
    return twin


def _own_parameters(twin: Module) -> None:
    """They share their memory with the original's, but `twin.to(...)` does not reach those."""
    own = {
        id(x): Parameter(x.detach(), x.requires_grad)
        for x in twin.parameters()
        if type(x) is Parameter
    }
    for module in twin.modules():
        module._parameters |= {name: own.get(id(x), x) for name, x in module._parameters.items()}
        if "generation_config" in vars(module):
            module.generation_config = copy.deepcopy(module.generation_config)


def _is_pretrained(module: Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _has_matrices(module: Module) -> bool:
    return not isinstance(module, Embedding) and any(x.dim() > 1 for x in module.parameters())
