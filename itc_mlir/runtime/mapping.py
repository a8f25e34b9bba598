"""Memory-maps weights, so that all the processes that load a file share one copy.

Mapping has two costs. Huge pages are available only if the OS and the file system allow them. And
overwriting the file changes the running model, which crashes with SIGBUS if the file gets shorter.
Each call therefore checks the file first, but that cannot catch a write during a call.
"""

import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from itc_mlir.runtime.container import Container, checksum_of
from itc_mlir.support.errors import ExecutionError

_LEAST_BYTES = 1 << 20
"""Sharing less than this is not worth depending on the file."""
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25


class MappedBlobs:
    def __init__(self, container: Container, numbers: Sequence[int]) -> None:
        self._name, self._length = container.name, container.length
        self._descriptor = os.dup(container.file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._checked_at = os.fstat(self._descriptor).st_mtime_ns
        self._blobs = [container.blob(number) for number in numbers]
        mapping = mmap.mmap(self._descriptor, self._length, access=mmap.ACCESS_READ)
        self._advise(mapping, _MADV_HUGEPAGE)  # For what has yet to come from the disk.
        self.arrays = [blob.within(np.frombuffer(mapping, np.uint8)) for blob in self._blobs]
        for number, array in zip(numbers, self.arrays, strict=True):
            container.check(number, [array.data])
        self._advise(mapping, _MADV_COLLAPSE)  # For what the page cache held in small pages.

    @staticmethod
    def if_worthwhile(container: Container, numbers: Sequence[int]) -> "MappedBlobs | None":
        """Map the blobs. Return None for format version 1, small blobs, or if mapping fails."""
        if container.version > 1 and sum(container.blob(n).size for n in numbers) >= _LEAST_BYTES:
            with suppress(OSError, ValueError):
                return MappedBlobs(container, numbers)
        return None

    def require_unchanged(self) -> None:
        status = os.fstat(self._descriptor)
        # `touch` changes the time as well, so the checksums decide.
        if status.st_size != self._length or (
            status.st_mtime_ns != self._checked_at and not self._is_intact()
        ):
            raise ExecutionError(
                f"{self._name} was overwritten while this model was using its weights\n"
                "hint: load it again; replace such a file with mv, or do not load it mapped"
            )
        self._checked_at = status.st_mtime_ns

    def _is_intact(self) -> bool:
        pairs = zip(self.arrays, self._blobs, strict=True)
        return all(checksum_of([array.data]) == blob.checksum for array, blob in pairs)

    def _advise(self, mapping: mmap.mmap, advice: int) -> None:
        """On the span of these blobs alone, since the rest may be for other targets."""
        start = min(blob.offset for blob in self._blobs) // mmap.PAGESIZE * mmap.PAGESIZE
        end = max(blob.offset + blob.size for blob in self._blobs)
        with suppress(OSError):
            mapping.madvise(advice, start, end - start)
