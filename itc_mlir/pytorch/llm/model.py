"""A compiled language model for PyTorch's users."""

from typing import Any

import torch

from itc_mlir.runtime.llm.generation import LanguageModel
from itc_mlir.runtime.llm.sampling import Chooser, Sampling


class TorchLanguageModel(LanguageModel):
    """What `itc.compile_llm` gives. It gives a tensor for a tensor, and draws as PyTorch does."""

    def generate(self, input_ids: Any, max_new_tokens: int = 64, **options: Any) -> Any:
        ids = super().generate(input_ids, max_new_tokens, **options)
        return torch.from_numpy(ids) if isinstance(input_ids, torch.Tensor) else ids

    def _chooser(self, sampling: Sampling) -> Chooser:
        seed = sampling.seed
        generator = None if seed is None else torch.Generator().manual_seed(int(seed))
        return lambda logits: torch.multinomial(
            torch.from_numpy(sampling.shares(logits))[None], 1, generator=generator
        )
