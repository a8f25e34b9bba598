"""Tells the compiler that a SentenceTransformer's pooling reads no padding, so it can be packed."""

import sys
from typing import Any

import torch
from torch import Tensor

from itc_mlir.importers.torch.private import GLOBAL_HOOKS, HOOKS

_ON_THE_WAY = "forward", "_forward_padded"


def is_sentence_transformer(kind: type) -> bool:
    """A subclass may read anything."""
    return kind is getattr(sys.modules.get("sentence_transformers"), "SentenceTransformer", None)


def pools_through_mask(model: Any) -> bool:
    """Whether only the library's own pooling sees the hidden states on the way to an embedding."""
    if not is_sentence_transformer(type(model)):
        return False
    from sentence_transformers.base.modules import Dense, Normalize, Transformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    parts = [*model]
    if [*map(type, parts[:2])] != [Transformer, Pooling] or not all(
        type(part) in (Dense, Normalize) and part.module_input_name == "sentence_embedding"
        for part in parts[2:]
    ):
        return False
    around = [vars(module) for module in (model, *parts, parts[0].auto_model)]
    is_watched = any(GLOBAL_HOOKS) or any(own[name] for own in around for name in HOOKS)
    return not is_watched and all(map(_is_unpatched, (model, *parts)))


def _is_unpatched(module: Any) -> bool:
    methods = (getattr(module, name, None) for name in _ON_THE_WAY)
    homes = (getattr(method, "__globals__", {}).get("__name__", "") for method in methods if method)
    return all(home.startswith("sentence_transformers.") for home in homes)


def without_padding(hidden: Tensor, mask: Tensor) -> Tensor:
    """The first position stays, since a pooling takes that where the mask leaves it no other."""
    is_read = (mask != 0) | (torch.arange(mask.shape[1]) == 0)
    return torch.where(is_read[..., None], hidden, 0)
