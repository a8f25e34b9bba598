"""Tiny seeded language models."""

import torch
import transformers

VOCABULARY = 101

_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_SETTINGS = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 100},
    "qwen2": _LLAMA | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "gemma": _LLAMA | {"head_dim": 24, "num_key_value_heads": 1},
    "gemma2": _LLAMA | {"head_dim": 8, "sliding_window": 7, "attn_logit_softcapping": 0.5},
}
ARCHITECTURES = list(_SETTINGS)


def tiny_model(architecture, **changes):
    """Weights are large, so that attention is sharp and a wrong position changes the answer."""
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.2}
    settings |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    settings |= _SETTINGS.get(architecture, _LLAMA) | changes
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def tokens(count, seed=0):
    return torch.randint(VOCABULARY, (1, count), generator=torch.Generator().manual_seed(seed))
