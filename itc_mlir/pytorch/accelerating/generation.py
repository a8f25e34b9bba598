"""Gives transformers' `generate` a cache whose steps run as native code."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from types import MethodType
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

from itc_mlir.pytorch.accelerating import token_loop
from itc_mlir.pytorch.accelerating.caches import Deferred
from itc_mlir.pytorch.accelerating.forms import Refusal
from itc_mlir.pytorch.accelerating.parts import Part, compiling
from itc_mlir.pytorch.llm.compilation import compile_steps, context_length
from itc_mlir.pytorch.llm.interception import ids_keyword, position_keyword
from itc_mlir.pytorch.llm.verification import cache_of
from itc_mlir.runtime.llm.decoding import Ids, Pages, Steps
from itc_mlir.support.arrays import as_tensor
from itc_mlir.support.errors import UnsupportedError, summary

_PROGRAMS = "token", "prompt", "batch"
_SETTINGS = {"cache", "use_cache", "return_dict", "logits_to_keep", "attention_mask"}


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
    }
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
    is_usual = config.use_cache and config.cache_implementation in (None, "dynamic", "hybrid")
    if is_usual and inputs.get("cache") is None:
        part: Part = model.itc_part
        try:
            inputs["cache"] = PagedCache(_engine(part))
            token_loop.keep_pytorch_to_this_thread()
            return None
        except UnsupportedError as error:
            with part.options.fallbacks.leaving(part.path, str(error)):
                part.options.fallbacks.say_no_more(part.path)
    return original(config, inputs, *rest, **more)


def _engine(part: Part) -> "Engine":
    if (found := _known_engine(part)) is None:
        with compiling():
            if (found := _known_engine(part)) is None:
                guard = part.guard()
                if not part.table.is_worth_adding(guard.key(_PROGRAMS)):
                    raise UnsupportedError("it keeps changing")
                try:
                    with part.refusing():
                        found = _compile(part, guard.snapshot())
                except UnsupportedError as error:
                    found = Refusal(summary(error))
                part.keep(guard, _PROGRAMS, found)
    if isinstance(found, Refusal):
        raise UnsupportedError(found.reason)
    return found


def _known_engine(part: Part) -> "Engine | Refusal | None":
    def fit(form: Engine | Refusal) -> Engine | Refusal | None:
        is_fit = isinstance(form, Refusal) or part.has_threads_enough(form.steps.programs["token"])
        return form if is_fit else None

    return part.table.find(part.guard().key(_PROGRAMS), fit)


def _compile(part: Part, model: Any) -> "Engine":
    recipe, driver = part.options.recipe_for(part.path), part.options.driver(in_place=True)
    # The cache is never less precise than the model's own, unless the model is quantized.
    is_half = model.dtype in (torch.float16, torch.bfloat16)
    own = str(model.dtype).removeprefix("torch.") if is_half else "float32"
    data = None if model.config.is_encoder_decoder else part.options.calibration
    length, dtype = context_length(model), "float16" if recipe else own
    return Engine(model, compile_steps(model, driver, _PROGRAMS, length, recipe, data, dtype))


class Engine:
    """The steps, and what it takes to read a call of the model's `forward`."""

    def __init__(self, model: Any, steps: Steps) -> None:
        self.steps, self.config, self.dtype = steps, model.config, model.dtype
        self.has_encoder: bool = model.config.is_encoder_decoder
        self.ids, self.positions = ids_keyword(model), position_keyword(model)
        self.mask = "decoder_attention_mask" if self.has_encoder else "attention_mask"
        self.known = _SETTINGS | {self.ids, self.positions, self.mask}
        if self.has_encoder:
            self.known |= {"encoder_outputs", model.main_input_name}
        decoder = inspect.signature(model.get_decoder().forward)
        self.masks_source = "encoder_attention_mask" in decoder.parameters


class PagedCache(Deferred):
    """Only tokens take slots, and not the padding to their left."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._columns = engine, 0
        self._pages, self._source = Pages(engine.steps.pools, 0), None
        self._source_mask: Any = None

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._columns

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select(beam_idx.numpy().astype(np.int64))

    def crop(self, tokens_to_remove: int) -> None:
        """Assisted decoding takes back the tokens that it has guessed wrongly."""
        if not -self._pages.lengths.min(initial=self._columns) < tokens_to_remove <= 0:
            self.become_real()
            self.crop(tokens_to_remove)
            return
        self._columns += int(tokens_to_remove)
        self._pages.lengths += int(tokens_to_remove)

    def native_step(self, part: Part, call: Mapping[str, Any]) -> Any:
        """The result of `forward`, or None if the call is not of a kind that steps can serve."""
        with suppress(UnsupportedError):
            if self._take_engine_of(part) and (read := self._read(call)):
                return self._step(call, *read)
        self.become_real()
        return None

    def _take_engine_of(self, part: Part) -> bool:
        """The cache may come from another model, or from this one before it changed."""
        engine = _engine(part)
        if engine is not self._engine:
            if engine.has_encoder or engine.steps.pools != self._engine.steps.pools:
                return False
            self._engine = engine
        return True

    def _step(self, call: Mapping[str, Any], ids: Ids, mask: Any, positions: Ids) -> Any:
        engine = self._engine
        width, copies = ids.shape[1], None
        kept = min(call.get("logits_to_keep") or width, width)
        if not self._columns:
            distinct, copies = self._start(call, ids, mask, positions)
            ids, mask, positions = ids[distinct], mask[distinct], positions[distinct]
        sequences, columns = mask.nonzero()
        chosen = np.flatnonzero(columns >= width - kept)
        rows = engine.steps.extend(
            self._pages, sequences, ids[mask], positions[mask], chosen, self._source
        )
        if len(rows) == len(ids) * kept:
            logits = rows.reshape(len(ids), kept, -1)
        else:
            logits = np.zeros((len(ids), kept, rows.shape[1]), rows.dtype)
            logits[mask[:, width - kept :]] = rows
        if copies is not None and len(copies) > len(ids):
            logits = logits[copies]
            self._select(copies)
        self._columns += width
        kind: Any = Seq2SeqLMOutput if engine.has_encoder else CausalLMOutputWithPast
        return kind(logits=torch.from_numpy(logits), cache=self)

    def _read(self, call: Mapping[str, Any]) -> tuple[Ids, Any, Ids] | None:
        """The new tokens, which of them are real, and their positions."""
        engine = self._engine
        given = {name for name, value in call.items() if value is not None and value is not False}
        needed = {engine.ids, *["encoder_outputs"] * engine.has_encoder}
        is_plain = (
            isinstance(call.get("logits_to_keep", 0), int) and call.get("return_dict") is not False
        )
        if not (needed <= given <= engine.known and is_plain):
            return None
        ids, past = call[engine.ids].numpy(), self._columns
        count, width = ids.shape
        whole = call.get(engine.mask)
        whole = np.ones((count, past + width), bool) if whole is None else whole.numpy() != 0
        if whole.shape != (count, past + width) or not width or not whole[:, -1].all():
            return None
        is_held = not past or np.array_equal(whole[:, :past].sum(1), self._pages.lengths)
        if (whole[:, :-1] > whole[:, 1:]).any() or not is_held or not self._takes_source(call):
            return None
        if engine.positions in given:
            positions = call[str(engine.positions)].numpy()
        elif engine.positions and not whole.all():  # Models differ in how they count padding.
            return None
        else:
            positions = np.arange(past, past + width)
        return (
            None
            if positions.ndim > 2
            else (ids, whole[:, past:], np.broadcast_to(positions, ids.shape))
        )

    def _takes_source(self, call: Mapping[str, Any]) -> bool:
        mask = call.get("attention_mask") if self._engine.masks_source else None
        if self._columns or not self._engine.has_encoder or mask is None:
            return True
        return mask.shape == call["encoder_outputs"][0].shape[:2] and bool(mask.any(1).all())

    def _start(self, call: Mapping[str, Any], *prompts: Any) -> tuple[Ids, Ids]:
        """Beams start as copies of a row. This gives the distinct rows, and which one each is."""
        engine, compared = self._engine, [*prompts]
        if engine.has_encoder:
            states = call["encoder_outputs"][0].detach().float().numpy()
            mask = call.get("attention_mask") if engine.masks_source else None
            compared += [
                states,
                np.ones(states.shape[:2], bool) if mask is None else mask.numpy() != 0,
            ]
        differs = [(x[1:] != x[:-1]).any(tuple(range(1, x.ndim))) for x in compared]
        is_new = np.r_[True, np.any(differs, 0)]
        distinct = np.flatnonzero(is_new)
        self._pages = Pages(engine.steps.pools, len(distinct))
        if engine.has_encoder:
            states, self._source_mask = (x[distinct] for x in compared[-2:])
            self._source = engine.steps.encode(
                states[self._source_mask], self._source_mask.nonzero()[0]
            )
        return distinct, is_new.cumsum() - 1

    def _select(self, rows: Ids) -> None:
        self._pages.select(rows)
        if self._source:
            self._source.select(rows)
            self._source_mask = self._source_mask[rows]

    def _real(self) -> Any:
        is_real = np.arange(self._columns, 0, -1) <= self._pages.lengths[:, None]
        own = self._gathered(self._pages, is_real) if self._columns else []
        cross = self._gathered(self._source, self._source_mask) if self._source else []
        return cache_of(self._engine.config, own, cross)

    def _gathered(self, pages: Pages, mask: Any) -> list[torch.Tensor]:
        """Padding gets the keys of slot 0, which the mask hides."""
        slots = np.zeros(mask.shape, np.int64)
        slots[mask] = pages.table[np.arange(pages.table.shape[1]) < pages.lengths[:, None]]
        gathered = (as_tensor(pool[0][:, slots]) for pool in pages.pools)
        return [x.transpose(0, 1).to(self._engine.dtype) for x in gathered]
