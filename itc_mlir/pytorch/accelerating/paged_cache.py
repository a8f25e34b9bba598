"""A cache for transformers' `generate`, which turns each call of `forward` into native steps."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

from itc_mlir.pytorch.accelerating.caches import Deferred
from itc_mlir.pytorch.accelerating.embedding import decoder_embeddings
from itc_mlir.pytorch.accelerating.engine import Engine, engine_of
from itc_mlir.pytorch.accelerating.parts import Part
from itc_mlir.pytorch.accelerating.token_loop import hand_over_to_pytorch
from itc_mlir.pytorch.llm.verification import cache_of
from itc_mlir.runtime.llm.cache import Ids, Pages
from itc_mlir.runtime.llm.scheduler import Scheduler
from itc_mlir.support.arrays import as_tensor
from itc_mlir.support.errors import UnsupportedError

_EMBEDDINGS = "inputs_embeds"


class PagedCache(Deferred):
    """Only tokens take slots, and not the padding to their left."""

    is_croppable = True  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]

    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler, self._columns = engine, engine.scheduler, 0
        self._pages, self._source = Pages(engine.scheduler.cache, 0), None
        self._source_mask: Any = None

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._columns

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select(beam_idx.numpy().astype(np.int64))

    def crop(self, tokens_to_remove: int) -> None:
        """Assisted decoding takes back the tokens that it has guessed wrongly."""
        if not -self._pages.lengths.min(initial=self._columns) < tokens_to_remove <= 0:
            self.become_real("its cache is cropped to a length, or to nothing")
            self.crop(tokens_to_remove)
            return
        self._columns += int(tokens_to_remove)
        self._pages.take_back(-int(tokens_to_remove))

    def activate_past_recording(self, *_: Any, **__: Any) -> None:
        """It holds all of the past anyway."""

    def become_real(self, reason: str = "") -> None:
        hand_over_to_pytorch(reason)
        super().become_real()

    def native_step(self, part: Part, by_parts: Callable[..., Any], call: Mapping[str, Any]) -> Any:
        """The result of `forward`, or None if the call is not of a kind that steps can serve."""
        try:
            self._take_engine_of(part)
            call, embeddings = self._embedded(part, by_parts, call)
            return self._step(call, *self._read(call), embeddings)
        except UnsupportedError as error:
            self.become_real(str(error))
            return None

    def _take_engine_of(self, part: Part) -> None:
        """The cache may come from another model, or from this one before it changed."""
        engine = engine_of(part)
        if engine is not self._engine:
            if engine.has_encoder or engine.steps.pools != self._engine.steps.pools:
                raise UnsupportedError("its cache was filled by another model")
            limit = engine.scheduler.rescaled_past
            self._engine, self._scheduler = (
                engine,
                Scheduler(engine.steps, self._pages.cache, limit),
            )

    def _embedded(
        self, part: Part, by_parts: Callable[..., Any], call: Mapping[str, Any]
    ) -> tuple[Mapping[str, Any], Any]:
        """A call with embeddings or images becomes one of ids, with the embeddings beside it."""
        engine, model = self._engine, part.module
        others = {name for name in call if name not in engine.known and _is_given(call[name])}
        if not others:
            return call, None
        is_multimodal = not self._columns and engine.config.get_text_config() is not engine.config
        are_outputs = any(name.startswith("output_") or name == "labels" for name in others)
        if engine.has_encoder or are_outputs or not (others == {_EMBEDDINGS} or is_multimodal):
            raise UnsupportedError(f"a step is called with {min(others - {_EMBEDDINGS} or others)}")
        if call.get("logits_to_keep") != 1:
            raise UnsupportedError(
                "it is given embeddings, and asked for more than the last logits"
            )
        is_plain = others == {_EMBEDDINGS}
        embeddings = call[_EMBEDDINGS] if is_plain else decoder_embeddings(part, by_parts, call)
        width = model.get_input_embeddings().weight.shape[1]  # pyright: ignore[reportCallIssue]
        if embeddings.shape[2:] != (width,) or (is_plain and _is_given(call.get(engine.ids))):
            raise UnsupportedError(f"{_EMBEDDINGS} is not in the form of the model's embeddings")
        engine.steps.programs = {
            **engine.steps.programs,
            **engine_of(part, ("embedded",)).steps.programs,
        }
        known = {name: value for name, value in call.items() if name in engine.known}
        ids = torch.zeros(embeddings.shape[:2], dtype=torch.int64)
        return known | {engine.ids: ids}, embeddings.detach().float().numpy()

    def _step(
        self, call: Mapping[str, Any], ids: Ids, mask: Any, positions: Ids, embeddings: Any
    ) -> Any:
        engine = self._engine
        width, copies = ids.shape[1], None
        kept = min(call.get("logits_to_keep") or width, width)
        if not self._columns:
            distinct, copies = self._start(call, ids, mask, positions, embeddings)
            embeddings = None if embeddings is None else embeddings[distinct]
            ids, mask, positions = ids[distinct], mask[distinct], positions[distinct]
        sequences, columns = mask.nonzero()
        chosen = np.flatnonzero(columns >= width - kept)
        rows = self._scheduler.extend(
            *(self._pages, sequences, ids[mask], positions[mask], chosen, self._source),
            None if embeddings is None else embeddings[mask],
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

    def _read(self, call: Mapping[str, Any]) -> tuple[Ids, Any, Ids]:
        """The new tokens, which of them are real, and their positions."""
        engine = self._engine
        needed = engine.ids, *["encoder_outputs"] * engine.has_encoder
        if missing := [name for name in needed if not _is_given(call.get(name))]:
            raise UnsupportedError(f"a step is called without {missing[0]}")
        if not isinstance(call.get("logits_to_keep", 0), int) or call.get("return_dict") is False:
            raise UnsupportedError("a step is asked for a tuple, or for logits by their positions")
        ids, past = call[engine.ids].numpy(), self._columns
        count, width = ids.shape
        whole = call.get(engine.mask)
        whole = np.ones((count, past + width), bool) if whole is None else whole.numpy() != 0
        if whole.shape != (count, past + width) or not width:
            raise UnsupportedError("its attention mask is not one row of flags for each sequence")
        if (whole[:, :-1] > whole[:, 1:]).any() or not whole[:, -1].all():
            raise UnsupportedError("its attention mask hides more than padding on the left")
        if past and not np.array_equal(whole[:, :past].sum(1), self._pages.lengths):
            raise UnsupportedError("its attention mask differs from the one that filled its cache")
        if not self._takes_source(call):
            raise UnsupportedError(
                "the mask of its encoder's results is empty, or of another shape"
            )
        if _is_given(positions := call.get(engine.positions or "")):
            positions = positions.numpy()  # pyright: ignore[reportOptionalMemberAccess]
        elif engine.positions and not whole.all():  # Models differ in how they count padding.
            raise UnsupportedError("a padded step is called without positions")
        else:
            positions = np.arange(past, past + width)
        if positions.ndim > 2:
            raise UnsupportedError("its positions have more than one axis")
        return ids, whole[:, past:], np.broadcast_to(positions, ids.shape)

    def _takes_source(self, call: Mapping[str, Any]) -> bool:
        mask = call.get("attention_mask") if self._engine.masks_source else None
        if self._columns or not self._engine.has_encoder or mask is None:
            return True
        return mask.shape == call["encoder_outputs"][0].shape[:2] and bool(mask.any(1).all())

    def _start(self, call: Mapping[str, Any], *prompts: Any) -> tuple[Ids, Ids]:
        """Beams start as copies of a row. This gives the distinct rows, and which one each is."""
        engine, compared = self._engine, [x for x in prompts if x is not None]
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
        self._pages = Pages(self._pages.cache, len(distinct))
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
        """Padding gets the keys of the first token, which the mask hides."""
        slots = np.full(mask.shape, pages.table[0, 0])
        slots[mask] = pages.table[np.arange(pages.table.shape[1]) < pages.lengths[:, None]]
        gathered = (as_tensor(pool[0][:, slots]) for pool in pages.cache.pools)
        return [x.transpose(0, 1).to(self._engine.dtype) for x in gathered]


def _is_given(value: Any) -> bool:
    return value is not None and value is not False
