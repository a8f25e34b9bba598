"""Checks that running with a cache gives what the model gives on the whole sequence."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from itc_mlir.errors import MismatchError, UnsupportedError, summary
from itc_mlir.llm.interception import attention_implementation
from itc_mlir.metrics import sqnr
from itc_mlir.runtime.generation import LanguageModel

if TYPE_CHECKING:
    from itc_mlir.llm.step import Decoder

_TOKENS = 12
_LEAST_SQNR = 65
"""Rounding in `f32` leaves about 100 dB."""


class Reference:
    """The model's own logits for a few seeded tokens."""

    def __init__(self, model: Any, max_length: int) -> None:
        shape = (1, min(_TOKENS, max_length))
        vocabulary = model.get_input_embeddings().weight.shape[0]
        self._ids = torch.from_numpy(np.random.default_rng(0).integers(vocabulary, size=shape))
        self._model = model

    def run(self) -> Tensor:
        with refusing(self._model), attention_implementation(self._model, "eager"):
            return self._model(input_ids=self._ids, use_cache=False, return_dict=True).logits

    def check_step(self, step: "Decoder", expected: Tensor) -> None:
        """Refuse a model with a state, or a notion of position, that the caches do not carry."""
        caches = [cache.zero_() for cache in step.empty_caches(self._ids.shape[1])]
        position, parts = torch.tensor(0), list[Tensor]()
        for ids in self._ids.chunk(2, 1):
            *caches, logits = step(ids, position, caches)
            position, parts = position + ids.shape[1], [*parts, logits]
        if not sqnr(expected, torch.cat(parts, 1)) >= _LEAST_SQNR:
            raise UnsupportedError("with only keys and values cached, it gives other logits")

    def check_compiled(self, compiled: LanguageModel, expected: Tensor) -> None:
        quality = sqnr(expected[0, -1], compiled.logits(self._ids))
        if not quality >= _LEAST_SQNR:
            raise MismatchError(
                f"the compiled model's logits differ from eager PyTorch's: SQNR {quality:.1f} dB"
            )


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
