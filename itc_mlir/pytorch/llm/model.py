"""A compiled language model for PyTorch's users."""

from typing import Any

import torch

from itc_mlir.runtime.llm.generation import Draw, LanguageModel


class TorchLanguageModel(LanguageModel):
    """What `itc.compile_llm` gives. It gives a tensor for a tensor, and draws as PyTorch does."""

    def generate(self, input_ids: Any, max_new_tokens: int | None = None, **options: Any) -> Any:
        ids = super().generate(input_ids, max_new_tokens, **options)
        return torch.from_numpy(ids) if isinstance(input_ids, torch.Tensor) else ids

    def _drawer(self, seed: int | None) -> Draw:
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        return lambda shares: torch.multinomial(
            torch.from_numpy(shares)[None], 1, generator=generator
        )
