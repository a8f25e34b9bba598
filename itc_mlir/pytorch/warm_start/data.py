"""A recipe and calibration data, as part of a key."""

import hashlib
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, IterableDataset

from itc_mlir.pytorch.guard.fingerprint import Fingerprint


def data_digest(data: Any) -> str:
    """Of what a file holds, or of each sample in turn. It raises if that would use the data up."""
    if isinstance(data, str | os.PathLike):
        return _file_digest(data)
    if hasattr(data, "shape") or isinstance(data, Mapping) or not _has_samples(data):
        return _digest(data)
    if not _is_repeatable(data):
        raise TypeError("the data may not be there for a second reading")
    hashed = xxhash.xxh3_128()
    with _same_chances_after(data):
        for sample in data:
            hashed.update(_digest(sample).encode())
    return hashed.hexdigest()


def _digest(value: Any) -> str:
    digest = (fingerprint := Fingerprint()).of(value)
    if not fingerprint.is_portable:
        raise TypeError("the data holds an object that cannot be read")
    return digest


def _file_digest(name: str | os.PathLike[str]) -> str:
    """A recipe's name may be a preset's."""
    if not os.path.exists(name):
        return os.fspath(name)
    if not os.path.isfile(name):
        raise TypeError("a pipe can be read only once")
    with open(name, "rb") as file:
        return os.path.basename(name) + hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # pyright: ignore[reportArgumentType]


def _has_samples(data: Any) -> bool:
    return hasattr(data, "__iter__") or hasattr(data, "__getitem__")


def _is_repeatable(data: Any) -> bool:
    if isinstance(data, DataLoader):
        batches = data.batch_sampler
        orders = data.sampler, batches, getattr(batches, "sampler", None)
        return _is_repeatable(data.dataset) and not any(isinstance(o, Iterator) for o in orders)
    is_indexed = isinstance(data, Sequence | Dataset) or hasattr(data, "shape")
    return is_indexed and not isinstance(data, IterableDataset)


@contextmanager
def _same_chances_after(data: Any) -> Iterator[None]:
    """So that a loader which shuffles or augments gives calibration the samples that were read."""
    owners = data, getattr(data, "sampler", None)
    own = [
        g for owner in owners if isinstance(g := getattr(owner, "generator", 0), torch.Generator)
    ]
    torch_states = [(one, one.get_state()) for one in (torch.default_generator, *own)]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in torch_states:
            generator.set_state(state)
