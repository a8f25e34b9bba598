"""Tiny seeded language models."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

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


def tiny_seq2seq(architecture):
    settings = {"vocab_size": VOCABULARY, "d_model": 32, "decoder_start_token_id": 1}
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if architecture == "t5":
        settings |= {"d_kv": 8, "d_ff": 48, "num_layers": 2}
        settings |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
        settings |= {"initializer_factor": 3.0}
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
        settings |= {f"{side}coder_{key}": n for side in ("en", "de") for key, n in sizes.items()}
        settings |= {"init_std": 0.3}
    kind = transformers.AutoModelForSeq2SeqLM
    if architecture == "whisper":
        settings |= {"num_mel_bins": 8, "max_source_positions": 20, "begin_suppress_tokens": None}
        kind = transformers.AutoModelForSpeechSeq2Seq
    torch.manual_seed(0)
    return kind.from_config(transformers.AutoConfig.for_model(architecture, **settings)).eval()


def word_tokenizer(**options):
    """Its words are w0, w1 and so on."""
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, **{"pad_token": "w0"} | options
    )
