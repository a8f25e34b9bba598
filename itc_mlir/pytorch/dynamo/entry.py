"""`torch.compile(model, backend="itc")`: ITC runs what it supports, and PyTorch the rest."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from itc_mlir.support.errors import FallbackWarning, InputError, UnsupportedError, as_refusal

_OPTIONS = ("threads", "target", "verify", "cache", "dump_dir", "quantize")


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """PyTorch's modes for autotuning turn on the measured search. The others change nothing."""
    if unknown := [name for name in options or () if name not in _OPTIONS]:
        raise InputError(f"unknown option {unknown[0]!r}; the options are {', '.join(_OPTIONS)}")
    settings: dict[str, Any] = {"search": "autotune" in (mode or ""), **(options or {})}
    if settings.get("quantize") is not None:
        from itc_mlir.transforms.quantization.recipe import as_recipe, for_part

        if (recipe := as_recipe(settings["quantize"])).needs_data:
            raise InputError(
                f"{recipe.preset} needs calibration data, which torch.compile cannot pass on\n"
                "hint: use w8a8-dynamic, or itc.accelerate"
            )
        settings["quantize"] = for_part(recipe, "")
    try:
        from itc_mlir.pytorch.dynamo.dispatch import Dispatcher

        with as_refusal():
            return Dispatcher(graph, settings).run
    except UnsupportedError as error:
        warnings.warn(f"ITC leaves to PyTorch a whole graph: {error}", FallbackWarning, 1)
        return graph.forward
