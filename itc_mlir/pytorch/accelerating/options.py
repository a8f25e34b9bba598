"""What all the parts of one accelerated model share: its options and its calibration data."""

from collections.abc import Mapping
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from itc_mlir.compiler.driver import Driver
from itc_mlir.importers.torch.copying import snapshot
from itc_mlir.pytorch.accelerating.fallbacks import Fallbacks
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.runtime.memory import PackedWeights
from itc_mlir.runtime.threads import thread_count
from itc_mlir.support.errors import InputError
from itc_mlir.support.files import PathLike
from itc_mlir.support.targets import missing_features, resolve_targets


class Options:
    def __init__(
        self,
        model: Module,
        quantize: Any,
        calibration: Any,
        dump_dir: PathLike | None,
        settings: Mapping[str, Any],
    ) -> None:
        """`settings` are the driver's. It raises if any option is wrong."""
        thread_count(settings["threads"])
        if missing := missing_features(target := resolve_targets(settings["target"])[0]):
            raise InputError(f"this CPU cannot run {target.name}: it lacks {', '.join(missing)}")
        if quantize is None and calibration is not None:
            raise InputError('calibration data has no use without a preset: add quantize="w8a8"')
        self.model, self.settings = model, settings
        self.fallbacks = Fallbacks(type(model).__name__)
        self._dump_dir, self._dumps, self._weights = dump_dir, 0, PackedWeights()
        self._recipe = self.calibration = None
        if quantize is not None:
            self._take_recipe(quantize, calibration)

    def driver(self, **more: Any) -> Driver:
        """For the next compile. All share their packed weights, as under two adapters."""
        self._dumps += 1
        folder = None if self._dump_dir is None else Path(self._dump_dir, str(self._dumps))
        return Driver(**self.settings, dump_dir=folder, weights=self._weights, **more)

    def recipe_for(self, path: str) -> Any:
        if self._recipe is None:
            return None
        from itc_mlir.transforms.quantization.recipe import for_part

        return for_part(self._recipe, path)

    @torch.no_grad()
    def calibration_for(self, path: str, call: Arguments) -> list[Any] | None:
        """What reaches the part, in the order of `call`, as the model runs on the data."""
        if not path or self.calibration is None:
            return self.calibration
        model: Any = snapshot(self.model, own_tensors=True).eval()
        seen, keywords = list[tuple[Any, ...]](), call.unflattened()[1]
        forward = (part := model.get_submodule(path)).forward

        # Not a hook, since some callers go straight to `forward`.
        @wraps(forward)
        def noting(*args: Any, **kwargs: Any) -> Any:
            ordered = {name: kwargs[name] for name in keywords if name in kwargs}
            seen.append(tuple(Arguments.of(args, ordered).tensors()))
            return forward(*args, **kwargs)

        part.forward = noting
        if _is_text(self.calibration[0] if self.calibration else None):
            if not (method := getattr(model, "encode", None) or getattr(model, "predict", None)):
                raise InputError("calibration data must be tensors: the model takes no text")
            method(self.calibration)
            return seen
        for item in self.calibration:
            if isinstance(item, Mapping):
                model(**item)
            else:
                model(*(item if isinstance(item, tuple) else (item,)))
        return seen

    def _take_recipe(self, quantize: Any, calibration: Any) -> None:
        from itc_mlir.transforms.quantization.recipe import as_recipe
        from itc_mlir.transforms.quantization.samples import items_of

        self._recipe = recipe = as_recipe(quantize)
        recipe.check_paths([path for path, _ in self.model.named_modules(remove_duplicate=False)])
        if calibration is None and recipe.needs_data:
            raise InputError(
                f"{recipe.preset} needs calibration data\n"
                "hint: give a few dozen real inputs, or use w8a8-dynamic, which needs none"
            )
        self.calibration = None if calibration is None else [*items_of(calibration)]


def _is_text(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, tuple | list) and isinstance(item[0], str))
