"""Reads a checkpoint's generation config into plain data."""

import json
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

_DEFAULTS = {"top_k": 50}
"""What transformers takes for a setting that the checkpoint leaves out, where that is not off."""
_NOT_ABOUT_TOKENS = ("_", "output_", "return_dict_in_generate", "transformers_version")


def stop_tokens(model: Any) -> tuple[int, ...]:
    ids = model.generation_config.eos_token_id
    return () if ids is None else (ids,) if isinstance(ids, int) else tuple(map(int, ids))


def settings_text(model: Any) -> str:
    """The settings that are set, as JSON. `generate` does not read a checkpoint's own additions."""
    names = [name for name in vars(GenerationConfig()) if not name.startswith(_NOT_ABOUT_TOKENS)]
    values = {name: getattr(model.generation_config, name, None) for name in names}
    settings = _DEFAULTS | {name: value for name, value in values.items() if value is not None}
    settings.pop("eos_token_id", None)  # The stop tokens are kept apart.
    if isinstance(biases := settings.get("sequence_bias"), Mapping):
        settings["sequence_bias"] = list(biases.items())  # A key in JSON cannot be a tuple.
    return json.dumps(settings, default=_as_json)


def _as_json(value: Any) -> Any:
    """Of an object that the runtime cannot use, it needs to know only that it is there."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, set | range) else type(value).__name__
