"""Checks the token ids that a caller gives."""

from typing import Any

import numpy as np

from itc_mlir.runtime.llm.cache import Ids
from itc_mlir.support.errors import InputError


def token_ids(given: Any, subject: str, vocabulary: int) -> Ids:
    """One sequence of ids, from a list, an array or a tensor of shape `[n]` or `[1, n]`."""
    try:
        ids = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{subject} must be token ids: {error}") from error
    if ids.size and ids.dtype.kind not in "iu":
        kind = ids.dtype if hasattr(given, "dtype") else type(given).__name__
        raise InputError(f"{subject} must be integer token ids, not {kind}")
    if ids.ndim > 1 and ids.shape[:-1] != (1,):
        raise InputError(f"{subject} must be one sequence, not a batch of shape {[*ids.shape]}")
    ids = ids.reshape(-1)
    if len(outside := np.flatnonzero((ids < 0) | (ids >= vocabulary))):
        raise InputError(
            f"{subject} has the id {ids[outside[0]]} at position {outside[0]}, "
            f"which is outside the vocabulary of {vocabulary} tokens"
        )
    return ids.astype(np.int64)
