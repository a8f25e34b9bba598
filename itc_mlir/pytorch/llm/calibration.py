"""Calibrates a language model, on the user's tokens or on text that it writes itself."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from itc_mlir.pytorch.llm.widening import Widened
from itc_mlir.runtime.llm.cache import Ids
from itc_mlir.runtime.llm.tokens import token_ids
from itc_mlir.support.errors import InputError
from itc_mlir.transforms.quantization.samples import is_array_file, items_of

_LONGEST_ROW = 512
_OWN_ROWS, _OWN_ROW_LENGTH = 32, 128


def calibration_rows(data: Any, vocabulary: int, max_length: int) -> Ids:
    """Cut the sequences into rows of one length. A short row is filled from the tokens after it."""
    if isinstance(data, str | os.PathLike) and not is_array_file(data):
        raise InputError("calibration data must be token ids: pass the text through the tokenizer")
    sequences = [
        ids
        for index, item in enumerate(items_of(data))
        for row in _sequences_in(item)
        if len(ids := token_ids(row, f"calibration sample {index}", vocabulary))
    ]
    if not sequences:
        raise InputError("the calibration data is empty")
    sizes = [len(ids) for ids in sequences]
    length = min(int(np.median(sizes)), _LONGEST_ROW, max_length)
    spans = zip(np.cumsum(sizes), sizes, strict=True)
    starts = np.concatenate([np.arange(end - size, end, length) for end, size in spans])
    return np.concatenate(sequences).take(starts[:, None] + np.arange(length), mode="wrap")


def _sequences_in(item: Any) -> Iterator[Any]:
    """An item is ids, a batch of them, a tokenizer's result, or a tuple that starts with ids."""
    if isinstance(item, Mapping):
        rows = list(_sequences_in(item.get("input_ids", [*item.values()])))
        masks = list(_sequences_in(item["attention_mask"])) if "attention_mask" in item else []
        for row, mask in zip(rows, masks, strict=False):
            yield np.asarray(row)[np.asarray(mask) != 0]
        yield from rows[len(masks) :]
    elif isinstance(item, tuple | list) and item and getattr(item[0], "ndim", 0):
        yield from _sequences_in(item[0])
    elif getattr(item, "ndim", 0) == 2 or (isinstance(item, list) and item and np.ndim(item[0])):
        yield from item
    else:
        yield item


def own_rows(model: Any, vocabulary: int, max_length: int) -> Ids:
    """Seeded samples from the model's own distribution, which resembles its training data."""
    generator = torch.Generator().manual_seed(0)
    columns, cache = [torch.randint(vocabulary, (_OWN_ROWS, 1), generator=generator)], None
    # Half-precision products are very slow on most CPUs.
    with Widened(model, "eager") as wide:
        for _ in range(min(_OWN_ROW_LENGTH, max_length) - 1):
            outputs = wide.model(
                input_ids=columns[-1], cache=cache, use_cache=True, return_dict=True
            )
            shares, cache = outputs.logits[:, -1].softmax(-1), outputs.cache
            columns.append(torch.multinomial(shares, 1, generator=generator))
    return torch.cat(columns, 1).numpy()
