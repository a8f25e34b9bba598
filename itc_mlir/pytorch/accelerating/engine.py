"""A model's compiled steps and their scheduler, which all its calls of `generate` share."""

import inspect
import os
from typing import Any

import torch

from itc_mlir.pytorch.accelerating.forms import Refusal
from itc_mlir.pytorch.accelerating.parts import Part, compiling
from itc_mlir.pytorch.llm.compilation import PROGRAMS, compile_steps, context_length
from itc_mlir.pytorch.llm.interception import ids_keyword, position_keyword
from itc_mlir.pytorch.llm.verification import rescaling_boundary
from itc_mlir.runtime.llm.cache import BLOCK, Cache, slot_bytes
from itc_mlir.runtime.llm.decoding import Steps
from itc_mlir.runtime.llm.scheduler import Scheduler
from itc_mlir.support.errors import UnsupportedError, summary

_SETTINGS = {"cache", "use_cache", "return_dict", "logits_to_keep", "attention_mask"}
_MOST_OF_MEMORY = 0.75
"""The bound on the cache. transformers' own has none, and a batch cannot wait for itself."""


def engine_of(part: Part, names: tuple[str, ...] = PROGRAMS) -> "Engine":
    """With the programs of those names."""
    if (found := _known_engine(part, names)) is None:
        with compiling():
            if (found := _known_engine(part, names)) is None:
                guard = part.guard()
                if not part.table.is_worth_adding(guard.key(names)):
                    raise UnsupportedError("it keeps changing")
                try:
                    with part.refusing():
                        found = _compile(part, guard.snapshot(), names)
                except UnsupportedError as error:
                    found = Refusal(summary(error))
                part.keep(guard, names, found)
    if isinstance(found, Refusal):
        raise UnsupportedError(found.reason)
    return found


def _known_engine(part: Part, names: tuple[str, ...]) -> "Engine | Refusal | None":
    def fit(form: Engine | Refusal) -> Engine | Refusal | None:
        is_fit = isinstance(form, Refusal) or part.has_threads_enough(form.steps.programs[names[0]])
        return form if is_fit else None

    return part.table.find(part.guard().key(names), fit)


def _compile(part: Part, model: Any, names: tuple[str, ...]) -> "Engine":
    recipe, driver = part.options.recipe_for(part.path), part.options.driver(in_place=True)
    # The cache is never less precise than the model's own, unless the model is quantized.
    is_half = model.dtype in (torch.float16, torch.bfloat16)
    own = str(model.dtype).removeprefix("torch.") if is_half else "float32"
    data = None if model.config.is_encoder_decoder else part.options.calibration
    length, dtype = context_length(model), "float16" if recipe else own
    return Engine(model, compile_steps(model, driver, names, length, recipe, data, dtype))


class Engine:
    """The steps, and what it takes to read a call of the model's `forward`."""

    def __init__(self, model: Any, steps: Steps) -> None:
        self.steps, self.config, self.dtype = steps, model.config, model.dtype
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * _MOST_OF_MEMORY
        cache = Cache.of(steps.pools, int(memory) // (BLOCK * slot_bytes(steps.pools)))
        self.scheduler = Scheduler(steps, cache, rescaling_boundary(model))
        self.has_encoder: bool = model.config.is_encoder_decoder
        self.ids, self.positions = ids_keyword(model), position_keyword(model)
        self.mask = "decoder_attention_mask" if self.has_encoder else "attention_mask"
        self.known = _SETTINGS | {self.ids, self.positions, self.mask}
        if self.has_encoder:
            self.known |= {"encoder_outputs", model.main_input_name}
        decoder = inspect.signature(model.get_decoder().forward)
        self.masks_source = "encoder_attention_mask" in decoder.parameters
