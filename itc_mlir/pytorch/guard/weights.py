"""Knows what each weight holds, whatever has written to it, without reading it at every call.

A version counter misses writes through `.data` and NumPy. The copy-on-write flag does not: PyTorch
clears it whenever it hands out writable memory. So a storage is hashed and then sealed with that
flag, and hashed again only once the seal is broken. Memory that something outside PyTorch can write
to cannot be sealed, and is hashed every time.
"""

import ctypes
import os
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor, UntypedStorage

from itc_mlir.importers.torch.private import copy_on_write
from itc_mlir.pytorch.guard.words import Words, words_of_storages, words_of_tensors
from itc_mlir.support.forking import new_lock

_MOST_READ_BYTES = 64 << 10
"""Of a storage whose words are compared at each check, which is quicker than hashing it."""


class Weights:
    """What some tensors were. It does not keep them alive, so each check is given them again."""

    def __init__(self, tensors: Sequence[Tensor], seal: bool = False) -> None:
        """Sealing pays only if there will be many checks."""
        self._seal, self._contents = seal, _ledger.read(tensors, seal)
        self._views = _views(tensors)
        self._settled: _Settled = None, 0, [], []

    @cached_property
    def digest(self) -> str:
        """It is the same in every process."""
        return xxhash.xxh3_128_hexdigest(repr((self._views, self._contents)).encode())

    def are_unchanged(self, tensors: Sequence[Tensor]) -> bool:
        """These must be the same objects as at first."""
        words, rewrites, unsealed, _ = self._settled
        if words and all(map(Words.are_unchanged, words)) and rewrites == _ledger.rewrites:
            return not unsealed or self._hold(tensors, unsealed)
        if not all(map(is_plain, tensors)) or _views(tensors) != self._views:
            return False
        if not self._hold(tensors, range(len(tensors))):
            return False
        settled = self._settled_now(tensors)
        # Again, for a write that came just before the words were read. Sealed ones cost nothing.
        if is_same := self._hold(tensors, range(len(tensors))):
            self._settled = settled
        return is_same

    def changed(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        now = zip(_views(tensors), _ledger.read(tensors, self._seal), strict=True)
        before = zip(self._views, self._contents, strict=True)
        return [x for x, new, old in zip(tensors, now, before, strict=True) if new != old]

    def _hold(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> bool:
        contents = _ledger.read([tensors[n] for n in numbers], self._seal)
        return contents == [self._contents[n] for n in numbers]

    def _settled_now(self, tensors: Sequence[Tensor]) -> "_Settled":
        """The words come first, so a write from now on either moves one or shows as unsealed."""
        storages, rewrites = [x.untyped_storage() for x in tensors], _ledger.rewrites
        words = words_of_tensors(tensors) if self._seal else None
        unsealed = [n for n, x in enumerate(tensors) if not _is_sealed(x)]
        if words and (small := {n for n in unsealed if storages[n].nbytes() <= _MOST_READ_BYTES}):
            words.append(words_of_storages([storages[n] for n in small]))
            unsealed = [n for n in unsealed if n not in small]
        return words, rewrites, unsealed, storages


_Settled = tuple[list[Words] | None, int, list[int], list[UntypedStorage]]
"""The words, the ledger's count, the tensors to hash at each check, and what the words lie in."""


def is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_quantized
    return plain and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def _views(tensors: Sequence[Tensor]) -> list[Hashable]:
    """Storages are numbered, since tied weights may be two tensors on one."""
    ties = dict[UntypedStorage, int]()
    return [
        (
            ties.setdefault(x.untyped_storage(), len(ties)),
            *(x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_neg(), x.is_conj()),
        )
        for x in tensors
    ]


def _is_small_buffer(tensor: Tensor) -> bool:
    """Models resize those, and torch 2.13 cannot write to a flagged storage after it has grown."""
    return type(tensor) is Tensor and tensor.untyped_storage().nbytes() <= _MOST_READ_BYTES


def _is_sealed(tensor: Tensor) -> bool:
    return bool((flag := copy_on_write()) and flag.is_set(tensor))


class _Ledger:
    """Each storage's digest. All guards share it, as they share the one flag of a storage."""

    def __init__(self) -> None:
        self.rewrites = 0
        """How often a storage was found changed. It may have been sealed again since."""
        self._digests = WeakKeyDictionary[UntypedStorage, str]()
        self._foreign = WeakKeyDictionary[UntypedStorage, int]()
        """The address of each one that PyTorch neither allocated nor can take over."""
        self._files = WeakKeyDictionary[UntypedStorage, UntypedStorage]()
        self._lock = new_lock()

    def read(self, tensors: Sequence[Tensor], seal: bool) -> list[str]:
        storages = [x.untyped_storage() for x in tensors]
        owners, mappings = Counter(storages), _Mappings()
        with self._lock:
            for storage, tensor in dict(zip(storages, tensors, strict=True)).items():
                if storage not in self._digests or not _is_sealed(tensor):
                    # NumPy's views hold a tensor each, and make the storage fixed in size.
                    may_seal = (
                        seal
                        and not _is_small_buffer(tensor)
                        and (flag := copy_on_write())
                        and (storage.resizable() or flag.tensors_on(storage) <= owners[storage])
                    )
                    start = self._sealed(tensor, mappings) if may_seal else storage.data_ptr()
                    self._note(storage, start)
            return [self._digests[storage] for storage in storages]

    def _note(self, storage: UntypedStorage, start: int) -> None:
        size = storage.nbytes()
        digest = xxhash.xxh3_128_hexdigest(
            memoryview((ctypes.c_char * size).from_address(start)) if size else b""
        )
        self.rewrites += self._digests.get(storage, digest) != digest
        self._digests[storage] = digest

    def _sealed(self, tensor: Tensor, mappings: "_Mappings") -> int:
        """Seal it if that can be done, and give its address, which would now break the seal."""
        storage, flag = tensor.untyped_storage(), copy_on_write()
        assert flag
        if self._foreign.get(storage) == (start := storage.data_ptr()):
            return start
        with suppress(RuntimeError):
            flag.set(tensor)
            return start
        if not mappings.is_checkpoint(start):
            self._foreign[storage] = start
            return start
        # A checkpoint as it is loaded. The mapping stays, since another thread may be reading it.
        flag.exchange_memory(storage, self._files.setdefault(storage, storage.clone()))
        return self._sealed(tensor, mappings)


class _Mappings:
    """The files that this process has mapped privately."""

    def is_checkpoint(self, address: int) -> bool:
        """Whether it lies in a safetensors file or in `torch.save`'s. NumPy maps neither."""
        path = next((path for span, path in self._files if address in span), None)
        with suppress(OSError):
            if path and os.path.isfile(path):
                with open(path, "rb") as file:
                    return (start := file.read(9)).startswith(b"PK") or start[8:] == b"{"
        return False

    @cached_property
    def _files(self) -> list[tuple[range, bytes]]:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
        rows = (row for line in lines if len(row := line.split(maxsplit=5)) == 6)
        return [
            (range(*(int(end, 16) for end in row[0].split(b"-"))), row[5])
            for row in rows
            if row[1].endswith(b"p")
        ]


_ledger = _Ledger()
