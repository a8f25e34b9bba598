"""A tiny seeded model of an architecture, with inputs that it accepts."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModel, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

Inputs = dict[str, Any]

_MOST_PARAMETERS = 120_000_000
_TOKENS = 16
_DEPTHS = {r"(\w+_)?(n|num|encoder|decoder)(_\w+)?_(layers?|blocks)|depth": 2}
_TABLES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": 256,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"max_position_embeddings": 2048,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|dff|n_inner|d_inner": 128,
}
_WIDTHS = {
    r"hidden_size|d_model|n_embd|embed_dim|emb_dim|dim|hidden_dim|embedding_size": 64,
    r"word_embed_proj_dim|(\w+_)hidden_size|projection_dim|lru_width": 64,
    r"(\w+_)?(attention_heads|key_value_heads|kv_heads)|n_heads?|num_heads": 4,
    r"head_dim|d_kv|rotary_dim|kv_channels|d_head": 16,
}
_WIDTHS |= {r"mamba_n_heads|mamba_num_heads": 8, r"mamba_d_head|mamba_head_dim": 16}
_WHOLE_HEADS = {
    r"(\w+_)?hidden_size|d_model|n_embd|embed_dim": 256,
    r"(\w+_)?(attention_heads|key_value_heads|kv_heads)|n_heads?|num_heads": 2,
    r"(q|kv|o)_lora_rank": 32,
}
_SHRINKINGS = (
    *({**_DEPTHS, **_TABLES, **widths} for widths in (_WIDTHS, _WHOLE_HEADS, {})),
    *(_DEPTHS, _TABLES, {}),
)
"""Configs tie their sizes together in many ways, so ever fewer are changed until one runs."""


def architectures() -> list[str]:
    return sorted(MODEL_MAPPING_NAMES)


def built(architecture: str) -> tuple[torch.nn.Module, Inputs, Inputs]:
    """The model and two calls of it. This raises if no variant of the config runs."""
    failures: list[Exception] = []
    for limits in _SHRINKINGS:
        try:
            model = _model(_shrunk(AutoConfig.for_model(architecture), limits))
            for first, second in zip(_calls(model), _calls(model), strict=True):
                try:
                    if _has_vanished(model(**first)):
                        _fit_batch_norms(model, first)
                    return model, first, second
                except Exception as error:
                    failures.append(error.with_traceback(None))
        except Exception as error:
            failures.append(error.with_traceback(None))
    raise failures[0] if failures else ValueError("its inputs are of no usual kind")


def _has_vanished(results: Any) -> bool:
    """Some untrained CNNs give only subnormal numbers, whose digits are rounding noise."""
    floats = [x for x in tree_leaves(results) if torch.is_tensor(x) and x.is_floating_point()]
    return bool(floats) and all((x.abs() < torch.finfo(x.dtype).tiny).all() for x in floats)


def _fit_batch_norms(model: torch.nn.Module, call: Inputs) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1
    model(**call)
    model.eval()


def _shrunk(config: Any, limits: dict[str, int]) -> Any:
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in list(vars(config).items()):
        limit = next((n for pattern, n in limits.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, PreTrainedConfig):
            _shrunk(value, limits)
        elif type(value) is int and (limit or name.endswith(("_token_id", "_token_index"))):
            setattr(config, name, min(value, limit or 255))
        elif name == "depths" and limits.keys() >= _DEPTHS.keys():
            setattr(config, name, [min(n, 2) for n in value])
    if isinstance(depth, int) and (kept := config.num_hidden_layers) < depth:
        for name, value in list(vars(config).items()):
            if isinstance(value, list | tuple) and len(value) == depth:
                # A hybrid keeps one layer of each of its first kinds.
                kinds = [x for n, x in enumerate(value) if x not in value[:n]]
                setattr(config, name, (kinds * kept)[:kept])
    with suppress(Exception):
        config.use_cache = False
    return config


def _model(config: Any) -> torch.nn.Module:
    with torch.device("meta"):
        if AutoModel.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it stays too large")
    torch.manual_seed(0)
    model = AutoModel.from_config(config, dtype=torch.float32).eval()
    # A matrix that starts as zeros would hide the layers before it, or tie a router's scores.
    for weight in model.parameters():
        if weight.dim() > 1 and weight.is_floating_point() and not weight.any():
            torch.nn.init.normal_(weight, std=0.02)
    return model


def _calls(model: Any) -> Iterator[Inputs]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None) or 64
    sides = (side, side) if isinstance(side, int) else tuple(side)[-2:]
    channels, frames = getattr(vision, "num_channels", 3), getattr(vision, "num_frames", 2)
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "input_feat_per_channel", 80)
    steps = 2 * getattr(config, "max_source_positions", 32)
    mask = (torch.arange(_TOKENS) < torch.tensor([[_TOKENS], [_TOKENS - 3]])).long()
    text = {"input_ids": torch.randint(3, 30, (2, _TOKENS)), "attention_mask": mask}
    shapes = {
        "pixel_values": [(2, channels, *sides), (2, frames, channels, *sides)],
        "pixel_values_videos": [(1, 2, channels, *sides)],
        "input_values": [(2, 4000), (2, 1, 4000), (2, getattr(config, "max_length", 64), bins)],
        "input_features": [(2, 64, bins), (2, bins, min(steps, 3000)), (2, 64, 160)],
    }
    signals = [{name: torch.randn(s)} for name in shapes if name in accepted for s in shapes[name]]
    with_text = [text | signal for signal in (*signals, {})] if "input_ids" in accepted else []
    for call in (*with_text, *signals):
        call |= {"decoder_input_ids": torch.randint(3, 30, (2, 8))}
        yield {name: value for name, value in call.items() if name in accepted}
