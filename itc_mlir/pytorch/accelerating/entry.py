"""`itc.accelerate`."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from torch.nn import Module

from itc_mlir.support.errors import FallbackWarning, InputError, UnsupportedError
from itc_mlir.support.files import PathLike

if TYPE_CHECKING:
    from itc_mlir.transforms.quantization.recipe import RecipeLike

_Model = TypeVar("_Model", bound=Module)


def accelerate(
    model: _Model,
    quantize: "RecipeLike | None" = None,
    calibration: Any = None,
    threads: int | None = None,
    *,
    cache: bool = True,
    target: str | Sequence[str] | None = None,
    verify: bool = True,
    dump_dir: PathLike | None = None,
) -> _Model:
    """A stand-in for `model` that runs as native code. `model` itself goes on running in PyTorch.

    The two are one model: a change to either is a change to both, and each call gives what eager
    PyTorch would give at that moment. The first call compiles for all shapes. What cannot be
    compiled runs in PyTorch, with a warning. `generate` is transformers' own.

    `quantize` is a preset such as "w8a8-dynamic", a Recipe or a recipe file's path. `calibration`
    is an iterable of the model's inputs, or of texts if the model has `encode` or `predict`. The
    other options are `itc.compile`'s. `dump_dir` gets a numbered folder for each compile.
    """
    if not isinstance(model, Module):
        raise InputError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    try:
        from itc_mlir.importers.torch.copying import original_of
        from itc_mlir.pytorch.accelerating.options import Options
        from itc_mlir.pytorch.accelerating.stand_in import can_have_stand_in, stand_in_for

        if not can_have_stand_in(model):
            raise UnsupportedError("it is TorchScript, or its class has __slots__")
    except UnsupportedError as error:
        warnings.warn(f"ITC leaves to PyTorch the whole model: {error}", FallbackWarning, 2)
        return model
    model = original_of(model)
    settings = {"threads": threads, "cache": cache, "target": target, "verify": verify}
    return stand_in_for(model, Options(model, quantize, calibration, dump_dir, settings))
