"""Recognizes transformers' models, without importing transformers for those of others."""

import sys

from torch.nn import Module


def is_around_pretrained(module: Module, root: Module) -> bool:
    """Whether it holds such a model and is not inside one, as a SentenceTransformer is."""
    if not any(map(_is_pretrained, module.modules())):
        return False
    return not any(module in one.modules() for one in root.modules() if _is_pretrained(one))


def _is_pretrained(module: Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)
