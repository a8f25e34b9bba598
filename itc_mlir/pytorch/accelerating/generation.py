"""The methods of transformers' `generate` that a stand-in replaces, so that steps run natively."""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

from itc_mlir.pytorch.accelerating import timestamps, token_loop
from itc_mlir.pytorch.accelerating.engine import engine_of
from itc_mlir.pytorch.accelerating.paged_cache import PagedCache
from itc_mlir.support.errors import UnsupportedError


def overrides_of(base: type) -> dict[str, Callable[..., Any]]:
    """The methods that the stand-in of such a model replaces, as far as the model has them."""

    def override(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(getattr(base, name))
        def overriding(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return method(self, MethodType(getattr(base, name), self), *args, **kwargs)

        return overriding

    methods = {
        "generate": token_loop.generate,
        "_get_logits_processor": token_loop.logits_processors,
        "_prepare_cache_for_generation": _prepare_cache,
        "prepare_inputs_for_generation": _prepare_inputs,
        "_get_top_k_continuations": token_loop.best_continuations,
    }
    if hasattr(base, "_extract_token_timestamps"):
        methods["_prepare_text_encoder_decoder_kwargs_for_generation"] = timestamps.encode
        methods["_extract_token_timestamps"] = timestamps.align
    return {name: override(name, one) for name, one in methods.items() if hasattr(base, name)}


def _prepare_cache(
    model: Any,
    original: Callable[..., Any],
    config: Any,
    inputs: dict[str, Any],
    *rest: Any,
    **more: Any,
) -> Any:
    """In the place of the method of `generate` that puts a cache among the model's inputs."""
    if config.use_cache and inputs.get("cache") is None:
        try:
            if (kind := config.cache_implementation) not in (None, "dynamic", "hybrid"):
                raise UnsupportedError(f"its cache_implementation is {kind!r}")
            inputs["cache"] = PagedCache(engine_of(model.itc_part))
            token_loop.keep_pytorch_to_this_thread()
            return None
        except UnsupportedError as error:
            token_loop.hand_over_to_pytorch(str(error))
    return original(config, inputs, *rest, **more)


def _prepare_inputs(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Phi-3 drops its cache when its rotary scaling changes, and runs its prompt again."""
    inputs = original(*args, **kwargs)
    if type(kwargs.get("cache")) is PagedCache and inputs.get("cache") is None:
        inputs["cache"] = PagedCache(engine_of(model.itc_part))
    return inputs
