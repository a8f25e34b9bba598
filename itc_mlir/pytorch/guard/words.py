"""Tells that no dict or tensor has changed, from a few words of each one's memory.

Asking a thousand objects through Python takes as long as a small model runs, but one gather of
their words takes microseconds. No offset is assumed: this module changes a dict and a tensor of its
own, and notes which words move. A word that moves proves nothing, so the caller then asks properly.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from itc_mlir.importers.torch.private import address_of, copy_on_write

_WORD = 8
_TENSOR_BYTES, _STORAGE_BYTES = 176, 64
"""How far into the C++ objects to look, which is less than they take."""
_MOST_INLINE_AXES = 5

# Word 0 is left out, since NumPy takes a null pointer for no memory.
_LAYOUT = {"data": (_WORD, True), "shape": (1 << 56,), "typestr": "u8", "version": 3}
_MEMORY = np.asarray(SimpleNamespace(__array_interface__=_LAYOUT))


class Words:
    """The caller must keep alive the objects that the addresses lie in."""

    def __init__(self, addresses: Iterable[int]) -> None:
        # In order, since a call has just pushed them out of the caches.
        self._indices = np.unique(np.fromiter(addresses, np.int64)) // _WORD - 1
        self._seen = self._read()

    def are_unchanged(self) -> bool:
        return self._read() == self._seen

    def moved(self) -> list[int]:
        now, seen = (np.frombuffer(words, np.uint64) for words in (self._read(), self._seen))
        return ((self._indices[now != seen] + 1) * _WORD).tolist()

    def _read(self) -> bytes:
        return _MEMORY.take(self._indices).tobytes()


def words_of_objects(dicts: Iterable[object], objects: Iterable[object]) -> Words | None:
    """The dicts' versions and the objects' classes. None where Python keeps no such version."""
    if not (versions := _dict_offsets()):
        return None
    classes = [id(one) + at for one in objects for at in _class_offsets()]
    return Words(classes + [id(one) + at for one in dicts for at in versions])


def words_of_tensors(tensors: Sequence[Tensor]) -> list[Words] | None:
    """Read them in order: each lies in memory that the ones before it show to be alive."""
    handles, fields, flags = _tensor_offsets()
    if not (handles and fields and flags) or any(x.dim() > _MOST_INLINE_AXES for x in tensors):
        return None
    inner = [address_of(x) + at for x in tensors for at in fields]
    inner += [address_of(x.untyped_storage()) + at for x in tensors for at in flags]
    return [Words(id(x) + at for x in tensors for at in handles), Words(inner)]


def words_of_storages(storages: Iterable[torch.UntypedStorage]) -> Words:
    """All that they hold. Read it only while the tensors' words are unchanged."""
    spans = [(start := one.data_ptr(), start + one.nbytes()) for one in storages if one.nbytes()]
    return Words(at for start, stop in spans for at in range(start - start % _WORD, stop, _WORD))


def _offsets(start: int, size: int, change: Callable[[], object]) -> list[int]:
    words = Words(range(start, start + size, _WORD))
    change()
    return [address - start for address in words.moved()]


@cache
def _class_offsets() -> list[int]:
    one, other = type("One", (), {})(), type("Other", (), {})
    return _offsets(id(one), object.__basicsize__, lambda: setattr(one, "__class__", other))


@cache
def _dict_offsets() -> list[int]:
    """The words that every assignment moves, even after Python has specialized the code."""
    holder: Any = type("Holder", (), {})()

    def assign() -> None:
        holder.value = object()

    assign()
    seen = [set(_offsets(id(vars(holder)), dict.__basicsize__, assign)) for _ in range(64)]
    return sorted(set.intersection(*seen))


@cache
@torch.inference_mode(False)
def _tensor_offsets() -> tuple[list[int], list[int], list[int]]:
    """Those of the Python object's pointer, of the view's fields, and of the copy-on-write flag."""
    if (flag := copy_on_write()) is None:
        return [], [], []
    tensor, third = (torch.zeros([1] * _MOST_INLINE_AXES, device="cpu") for _ in range(2))
    twos = [2] * _MOST_INLINE_AXES
    other = torch.zeros(64, dtype=torch.int8, device="cpu").as_strided(twos, twos, 1)
    storage = tensor.untyped_storage()
    flag.set(tensor)
    flags = _offsets(address_of(storage), _STORAGE_BYTES, lambda: tensor.add_(1))
    flags += _offsets(address_of(storage), _STORAGE_BYTES, lambda: storage.resize_(1 << 16))
    fields = _offsets(address_of(tensor), _TENSOR_BYTES, lambda: setattr(tensor, "data", other))
    fields += _offsets(address_of(tensor), _TENSOR_BYTES, lambda: setattr(tensor, "data", other[0]))
    swap = torch.utils.swap_tensors
    handles = _offsets(id(tensor), Tensor.__basicsize__, lambda: swap(tensor, third))
    # A view has a size and a stride for each axis. With fewer, the search has not gone far enough.
    return handles, sorted(set(fields)) * (len(set(fields)) > 2 * _MOST_INLINE_AXES + 2), flags
