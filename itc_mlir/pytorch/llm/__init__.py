"""Hugging Face causal language models, compiled with a key-value cache."""

from itc_mlir.pytorch.llm.compilation import compile_llm

__all__ = ["compile_llm"]
