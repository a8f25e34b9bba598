"""What all the parts of one accelerated model share: its options, and its warnings."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from itc_mlir.pytorch.accelerating.patching import bare
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.runtime.threads import thread_count
from itc_mlir.support.errors import FallbackWarning, InputError

if TYPE_CHECKING:
    from itc_mlir.transforms.quantization.recipe import Recipe

TAKES_A_CACHE = "it is called with transformers' own cache, or with inputs that need one"

_left = ContextVar[dict[str, str] | None]("left", default=None)


@dataclass
class Options:
    model: Module
    recipe: "Recipe | None"
    calibration: Any
    threads: int | None
    _reported: set[str] = field(default_factory=set)

    @staticmethod
    def checked(model: Module, quantize: Any, calibration: Any, threads: int | None) -> "Options":
        thread_count(threads)
        if quantize is None:
            if calibration is not None:
                raise InputError(
                    'calibration data has no use without a preset: add quantize="w8a8"'
                )
            return Options(model, None, None, threads)
        from itc_mlir.transforms.quantization.recipe import as_recipe
        from itc_mlir.transforms.quantization.samples import items_of

        recipe = as_recipe(quantize)
        recipe.check_paths([path for path, _ in model.named_modules(remove_duplicate=False)])
        if calibration is None and recipe.needs_data:
            raise InputError(
                f"{recipe.preset} needs calibration data\n"
                "hint: give a few dozen real inputs, or use w8a8-dynamic, which needs none"
            )
        return Options(
            model, recipe, None if calibration is None else [*items_of(calibration)], threads
        )

    def for_part(self, path: str, call: Arguments) -> dict[str, Any]:
        """The options of `itc.compile`, for such a call of the submodule at `path`."""
        if self.recipe is None:
            return {"threads": self.threads}
        from itc_mlir.transforms.quantization.recipe import for_part

        data = None if self.calibration is None else self._inputs_of(path, call)
        return {
            "threads": self.threads,
            "quantize": for_part(self.recipe, path),
            "calibration": data,
        }

    def say_no_more(self, path: str) -> None:
        """The part's failure to generate is reported, so its use of a plain cache is no news."""
        self._reported.add(f"{path or type(self.model).__name__}: {TAKES_A_CACHE}")

    @contextmanager
    def reporting(self) -> Iterator[dict[str, str]]:
        """Gathers why each part is left to PyTorch. The outermost call then warns once."""
        if (left := _left.get()) is not None:
            yield left
            return
        reset = _left.set(left := {})
        try:
            yield left
        finally:
            _left.reset(reset)
        # A module that fails because of one inside it is no news.
        causes = [
            f"{path or type(self.model).__name__}: {reason}"
            for path, reason in left.items()
            if not any(other != path and other.startswith(f"{path}.".lstrip(".")) for other in left)
        ]
        if news := [cause for cause in causes if cause not in self._reported]:
            self._reported.update(news)
            more = f"; and {len(news) - 3} more" * (len(news) > 3)
            warnings.warn(
                f"ITC leaves to PyTorch {'; '.join(news[:3])}{more}", FallbackWarning, stacklevel=1
            )

    @torch.no_grad()
    def _inputs_of(self, path: str, call: Arguments) -> list[tuple[Any, ...]]:
        """What reaches the part, in the order of `call`, as the model runs on the data."""
        if not path:
            return self.calibration
        model: Any = bare(self.model).eval()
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


def _is_text(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, tuple | list) and isinstance(item[0], str))
