"""A compiled language model for PyTorch's users: tensors in and out, and sampling."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from itc_mlir.errors import ExecutionError, InputError
from itc_mlir.runtime.generation import Chooser, LanguageModel, Logits


class TorchLanguageModel(LanguageModel):
    """What `itc.compile_llm` gives. It is greedy unless a sampling option is set."""

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int = 64,
        *,
        attention_mask: Any = None,
        **options: Any,
    ) -> Any:
        """The prompt and the new ids, as a tensor for a tensor. It takes `stream`'s options."""
        if attention_mask is not None and not np.asarray(attention_mask).all():
            raise InputError("the attention mask hides tokens: give the prompt without padding")
        if unknown := options.keys() - (known := type(self).stream.__kwdefaults__ or {}):
            raise InputError(f"{min(unknown)} is not an option; the options are {', '.join(known)}")
        ids = self._joined(input_ids, list(self.stream(input_ids, max_new_tokens, **options)))
        return torch.from_numpy(ids) if isinstance(input_ids, torch.Tensor) else ids

    def stream(
        self,
        input_ids: Any,
        max_new_tokens: int = 64,
        *,
        stop_tokens: Any = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Give each new id as soon as it is known, up to and including the first stop token.

        `stop_tokens` are by default the model's. Without a `seed`, PyTorch's own generator draws.
        """
        choose = chooser(temperature, top_k, top_p, seed, do_sample)
        return self._start(input_ids, max_new_tokens, stop_tokens, choose)


def chooser(
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    do_sample: bool | None = None,
) -> Chooser:
    if seed is not None and not (isinstance(seed, Integral) and 0 <= seed < 2**64):
        raise InputError(f"the seed must be a whole number from 0 to 2**64 - 1, not {seed!r}")
    if do_sample is None:
        do_sample = (temperature, top_k, top_p) != (None, None, None)
    if temperature == 0 or not do_sample:
        return np.ndarray.argmax
    warpers = _warpers(temperature, top_k, top_p)
    generator = None if seed is None else torch.Generator().manual_seed(int(seed))

    def sample(logits: Logits) -> torch.Tensor:
        scores = torch.from_numpy(logits)[None]
        for warper in warpers:
            scores = warper(None, scores)
        if (shares := scores.softmax(-1)).isnan().any():
            raise ExecutionError("cannot sample: the logits, over the temperature, are not finite")
        return torch.multinomial(shares, 1, generator=generator)

    return sample


def _warpers(temperature: float | None, top_k: int | None, top_p: float | None) -> list[Any]:
    """In the order in which transformers applies them. They check their own settings."""
    try:
        return [
            *([] if temperature is None else [TemperatureLogitsWarper(float(temperature))]),
            *([] if top_k is None else [TopKLogitsWarper(top_k)]),
            *([] if top_p is None else [TopPLogitsWarper(top_p)]),
        ]
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot sample: {error}") from error
