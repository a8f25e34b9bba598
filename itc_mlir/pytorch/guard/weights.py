"""Knows what each weight holds, whatever has written to it, without reading it at every call.

A version counter misses writes through `.data` and NumPy. The copy-on-write flag does not: PyTorch
clears it whenever it hands out writable memory. So a storage is hashed and then sealed with that
flag, and hashed again only once the seal is broken. Memory that something outside PyTorch can write
to cannot be sealed, and is hashed every time.
"""

import ctypes
import mmap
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
from itc_mlir.pytorch.guard.words import words_of_tensors
from itc_mlir.support.forking import new_lock


class Weights:
    """What some tensors were. It does not keep them alive, so each check is given them again."""

    def __init__(self, tensors: Sequence[Tensor], seal: bool = False) -> None:
        """Sealing pays only if there will be many checks."""
        self._seal, self._contents = seal, _ledger.read(tensors, seal)
        self._views = _views(tensors)
        self._settle(tensors)

    @cached_property
    def digest(self) -> str:
        """It is the same in every process."""
        return xxhash.xxh3_128_hexdigest(repr((self._views, self._contents)).encode())

    def are_unchanged(self, tensors: Sequence[Tensor]) -> bool:
        """These must be the same objects as at first."""
        words, rewrites, unsealed, _ = self._settled
        if words and words[0].are_unchanged() and words[1].are_unchanged():  # noqa: SIM102
            if rewrites == _ledger.rewrites:
                return not unsealed or self._hold(tensors, unsealed)
        rewrites = _ledger.rewrites
        if not all(map(is_plain, tensors)) or _views(tensors) != self._views:
            return False
        if is_same := self._hold(tensors, range(len(tensors))):
            self._settle(tensors, rewrites)
        return is_same

    def changed(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        now = zip(_views(tensors), _ledger.read(tensors, self._seal), strict=True)
        before = zip(self._views, self._contents, strict=True)
        return [x for x, new, old in zip(tensors, now, before, strict=True) if new != old]

    def _hold(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> bool:
        contents = _ledger.read([tensors[n] for n in numbers], self._seal)
        return contents == [self._contents[n] for n in numbers]

    def _settle(self, tensors: Sequence[Tensor], rewrites: int = -1) -> None:
        """The words come first, so a write from now on either moves one or shows as unsealed."""
        storages = [x.untyped_storage() for x in tensors]
        words = words_of_tensors(tensors) if self._seal else None
        unsealed = [n for n, x in enumerate(tensors) if not _is_sealed(x)]
        self._settled = words, rewrites, unsealed, storages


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
        if not mappings.is_private_file(start):
            self._foreign[storage] = start
            return start
        # A checkpoint as it is loaded. The mapping stays, since another thread may be reading it.
        flag.exchange_memory(storage, self._files.setdefault(storage, storage.clone()))
        _drop_pages(start, storage.nbytes())
        return self._sealed(tensor, mappings)


class _Mappings:
    def is_private_file(self, address: int) -> bool:
        return any(address in span for span in self._spans)

    @cached_property
    def _spans(self) -> list[range]:
        rows = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
        spans = (row[0].split(b"-") for row in rows if row[1].endswith(b"p") and row[4] != b"0")
        return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


def _drop_pages(start: int, size: int) -> None:
    """Those that lie wholly in that memory."""
    first, stop = start + -start % mmap.PAGESIZE, (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < stop:
        span = ctypes.c_void_p(first), ctypes.c_size_t(stop - first)
        ctypes.pythonapi.madvise(*span, mmap.MADV_DONTNEED)


_ledger = _Ledger()
