"""Checks that steps on a paged cache give what the model itself gives."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from itc_mlir.pytorch.llm.architecture import AttentionLayer
from itc_mlir.pytorch.llm.interception import ids_keyword, is_rescaled, position_keyword
from itc_mlir.pytorch.llm.widening import Widened
from itc_mlir.runtime.llm.cache import BLOCK, Cache, Pages, blocks_for
from itc_mlir.runtime.llm.decoding import Logits, Steps
from itc_mlir.runtime.llm.scheduler import Scheduler
from itc_mlir.support.errors import MismatchError, UnsupportedError, summary
from itc_mlir.support.metrics import sqnr

_TOKENS, _SOURCE_TOKENS = 12, 7
_LEAST_SQNR = 65
"""Rounding in `f32` leaves about 100 dB."""
_LEAST_ROUNDED_SQNR = 5
_BOUNDARIES = (
    "sliding_window",
    "window_size",
    "attention_chunk_size",
    "floor_scale",
    "relative_attention_max_distance",
    "original_max_position_embeddings",
)
"""The settings that name a length past which a model attends or scales in another way."""


class Reference:
    """The model's own logits, in float32, for a few seeded tokens."""

    def __init__(self, model: Any, max_length: int, takes_embeddings: bool = False) -> None:
        self._takes_embeddings = takes_embeddings
        self._model, self._max_length = model, max_length
        self._random = np.random.default_rng(0)
        vocabulary = model.get_output_embeddings().weight.shape[0]
        self._ids = self._random.integers(vocabulary, size=min(_TOKENS, max_length))
        self._states = None
        if model.config.is_encoder_decoder:
            shape = _SOURCE_TOKENS, model.get_encoder().config.hidden_size
            self._states = self._random.standard_normal(shape, np.float32)

    def run(self) -> Tensor:
        with refusing(self._model):
            return self._logits(self._ids, use_cache=False)

    def check_architecture(
        self, steps: Steps, layers: Sequence[AttentionLayer], expected: Tensor
    ) -> None:
        """Refuse a model with a state, or a notion of position, that the cache does not carry."""
        if not self._quality(steps, expected) >= _LEAST_SQNR:
            raise UnsupportedError("with only keys and values cached, it gives other logits")
        for name, boundary in sorted(self._boundaries().items(), key=itemgetter(1)):
            if (
                not self._quality_at(min(boundary + 1, self._max_length - 1), steps, layers)
                >= _LEAST_SQNR
            ):
                raise UnsupportedError(f"it gives other logits past its {name} of {boundary}")

    def check_compiled(self, steps: Steps, expected: Tensor, is_rounded: bool) -> None:
        quality = self._quality(steps, expected)
        message = f"the compiled model's logits differ from eager PyTorch's: SQNR {quality:.1f} dB"
        if not is_rounded and not quality >= _LEAST_SQNR:
            raise MismatchError(message)
        if not quality >= _LEAST_ROUNDED_SQNR:
            warnings.warn(message, stacklevel=2)

    def _logits(self, ids: Any, **inputs: Any) -> Tensor:
        if self._takes_embeddings:
            inputs["inputs_embeds"] = torch.from_numpy(embedded(self._model, ids))[None]
        else:
            inputs[ids_keyword(self._model)] = torch.from_numpy(ids)[None]
        if self._states is not None:
            inputs["encoder_outputs"] = BaseModelOutput(torch.from_numpy(self._states)[None])  # pyright: ignore[reportArgumentType]
        with Widened(self._model, "eager") as wide:
            return wide.model(**inputs, return_dict=True).logits[0]

    def _extend(self, steps: Steps, pages: Pages, sequences: Any, ids: Any, *rest: Any) -> Logits:
        embeddings = embedded(self._model, ids) if self._takes_embeddings else None
        return Scheduler(steps, pages.cache).extend(
            pages, sequences, ids, *rest, embeddings=embeddings
        )

    def _source(self, steps: Steps) -> Pages | None:
        sequences = np.zeros(_SOURCE_TOKENS, np.int64)
        return None if self._states is None else steps.encode(self._states, sequences)

    def _quality(self, steps: Steps, expected: Tensor) -> float:
        """Through each program: most of the ids as a prompt, then one, then one in two beams."""
        source, count = self._source(steps), len(self._ids)
        pages = Pages(Cache.of(steps.pools, blocks_for(count + 1)), 1)
        ends = [end for end in (count - 2, count - 1, count) if end > 0]
        rows, got = [], list[Logits]()
        for start, stop in zip([0, *ends], ends, strict=False):
            positions, beams = (
                np.arange(start, stop),
                1 + (stop == count and "batch" in steps.programs),
            )
            for memory in filter(None, (pages, source)):
                memory.select(np.zeros(beams, np.int64))
            sequences, positions = (
                np.arange(beams).repeat(len(positions)),
                np.tile(positions, beams),
            )
            chosen = np.flatnonzero(positions == stop - 1)
            got.append(
                self._extend(
                    steps, pages, sequences, self._ids[positions], positions, chosen, source
                )
            )
            rows += [stop - 1] * beams
        return sqnr(expected[rows], np.concatenate(got))

    def _boundaries(self) -> dict[str, int]:
        config = self._model.config.get_text_config(decoder=True)
        settings = vars(config) | (getattr(config, "rope_parameters", None) or {})
        found = {name: settings.get(name) for name in _BOUNDARIES}
        found.setdefault("max_position_embeddings", rescaling_boundary(self._model))
        return {
            name: n for name, n in found.items() if isinstance(n, int) and 0 < n < self._max_length
        }

    def _quality_at(self, length: int, steps: Steps, layers: Sequence[AttentionLayer]) -> float:
        """One token after made-up keys and values, which costs far less than a prompt that long."""
        slots = blocks_for(length + 1) * BLOCK
        made_up = {
            shape: self._random.standard_normal((1, shape[0], slots, shape[1]), np.float32)
            for shape in dict.fromkeys(pool[:2] for pool in steps.pools)
        }
        pools = [made_up[pool[:2]] for pool in steps.pools]
        numbers = [layer.number for layer in layers if not layer.is_cross]
        tensors = [torch.from_numpy(pool[:, :, :length]) for pool in pools]
        cache = cache_of(self._model.config, tensors, numbers=numbers)
        inputs: dict[str, Any] = {"cache": cache, "use_cache": True}
        if keyword := position_keyword(self._model):
            inputs[keyword] = torch.tensor([[length]])
        expected, first = self._logits(self._ids[:1], **inputs), np.zeros(1, np.int64)
        del cache, inputs
        pages = Pages(Cache(pools), 1)
        pages.append(first.repeat(length))
        got = self._extend(
            steps, pages, first, self._ids[:1], first + length, first, self._source(steps)
        )
        return sqnr(expected, got)


def embedded(model: Any, ids: Any) -> Any:
    return model.get_input_embeddings()(torch.as_tensor(ids)).detach().float().numpy()


def cache_of(
    config: Any, own: Sequence[Tensor], cross: Sequence[Tensor] = (), numbers: Sequence[int] = ()
) -> Any:
    """transformers' cache, from each layer's keys and then its values."""

    def filled(cache: Any, tensors: Sequence[Tensor]) -> Any:
        known = len(cache.layers) or len(
            tensors
        )  # Later layers may share the keys of earlier ones.
        for number, key, value in zip(
            numbers or range(known), tensors[::2], tensors[1::2], strict=False
        ):
            if number < known:
                cache.update(key, value, number)
        return cache

    if config.is_encoder_decoder:
        return EncoderDecoderCache(filled(DynamicCache(), own), filled(DynamicCache(), cross))
    return filled(DynamicCache(config=config.get_text_config(decoder=True)), own)


def rescaling_boundary(model: Any) -> int | None:
    """The length past which rotary frequencies change, if they ever do."""
    for module in filter(is_rescaled, model.modules()):
        is_long = module.rope_type == "longrope"
        return (
            module.config.rope_parameters["original_max_position_embeddings"]
            if is_long
            else module.original_max_seq_len
        )
    return None


@contextmanager
def refusing(model: Any) -> Iterator[None]:
    """Whatever goes wrong as the model's code meets our attention is the architecture's doing."""
    try:
        yield
    except Exception as error:
        reason = str(error)
        if not isinstance(error, UnsupportedError):
            reason = f"it cannot run with ITC's attention ({summary(error)})"
        name = type(model).__name__
        raise UnsupportedError(f"the architecture {name} is not supported: {reason}") from error
