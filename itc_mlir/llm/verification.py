"""Checks that running with a cache gives what the model gives on the whole sequence."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from itc_mlir.errors import MismatchError, UnsupportedError
from itc_mlir.llm.interception import attention_implementation
from itc_mlir.llm.step import Decoder
from itc_mlir.metrics import sqnr
from itc_mlir.runtime.generation import LanguageModel

_TOKENS = 12
_LEAST_SQNR = 65
"""Rounding in `f32` leaves about 100 dB."""


class Reference:
    """The model's own logits for a few seeded tokens."""

    def __init__(self, model: Any, max_length: int) -> None:
        shape = (1, min(_TOKENS, max_length))
        vocabulary = model.get_input_embeddings().weight.shape[0]
        self._ids = torch.from_numpy(np.random.default_rng(0).integers(vocabulary, size=shape))
        with attention_implementation(model, "eager"):
            outputs = model(input_ids=self._ids, use_cache=False, return_dict=True)
        self._logits: Tensor = outputs.logits

    def check_step(self, step: Decoder) -> None:
        """Refuse a model with a state, or a notion of position, that the caches do not carry."""
        caches = [cache.zero_() for cache in step.empty_caches(self._ids.shape[1])]
        position, parts = torch.tensor(0), list[Tensor]()
        for ids in self._ids.chunk(2, 1):
            *caches, logits = step(ids, position, caches)
            position, parts = position + ids.shape[1], [*parts, logits]
        if not sqnr(self._logits, torch.cat(parts, 1)) >= _LEAST_SQNR:
            raise UnsupportedError("with only keys and values cached, it gives other logits")

    def check_compiled(self, compiled: LanguageModel) -> None:
        quality = sqnr(self._logits[0, -1], compiled.logits(self._ids))
        if not quality >= _LEAST_SQNR:
            raise MismatchError(
                f"the compiled model's logits differ from eager PyTorch's: SQNR {quality:.1f} dB"
            )
