"""Memory for weights and arenas, on huge pages where the system gives them."""

import contextlib
import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash
from numpy.typing import NDArray

from itc_mlir.runtime.threads import thread_count
from itc_mlir.support.errors import ExecutionError, UnsupportedError
from itc_mlir.support.targets import CACHE_LINE

Bytes = NDArray[np.uint8]

HUGE_PAGE = 2 << 20
_MOST_FILLERS = 4


def allocate(size: int) -> Bytes:
    """Zeroed bytes, aligned to a page, and private to this process after a fork."""
    # A huge page is resident as a whole, which small models should not pay for.
    alignment = HUGE_PAGE if size >= HUGE_PAGE // 2 else 1
    try:
        mapping = mmap.mmap(-1, size + 2 * alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise ExecutionError(f"cannot allocate {size:,} bytes: {error}") from error
    if alignment > 1:
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % alignment
    return whole[start : start + size]


def reserve(size: int) -> Bytes:
    """Like `allocate`, for much that may never be used: it takes a small page at a time."""
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise ExecutionError(f"cannot reserve {size:,} bytes: {error}") from error
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def return_freed_memory() -> None:
    """glibc keeps what lies between live arrays, which is much after large temporaries."""
    with contextlib.suppress(AttributeError):
        ctypes.pythonapi.malloc_trim(0)


def require_executable_memory() -> None:
    """LLVM aborts the process if the system does not let it make memory executable."""
    page = allocate(mmap.PAGESIZE)
    start, size = ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(page.size)
    if ctypes.pythonapi.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
        raise UnsupportedError(
            "this process may not make memory executable, as under MemoryDenyWriteExecute\n"
            "hint: lift that rule, or save the model as a .so and load it as a C library"
        )


def aligned(size: int) -> int:
    return size + -size % CACHE_LINE


class PackedWeights:
    """The constants of a model's variants, each held once. What no variant uses is freed."""

    def __init__(self) -> None:
        self._placed = weakref.WeakValueDictionary[str, Bytes]()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """The programs own the constants, so a copy starts empty."""
        return PackedWeights, ()

    def place(
        self, arrays: Iterable[NDArray[np.generic]], sizes: Sequence[int]
    ) -> Iterator[tuple[str, Bytes]]:
        """Store flat arrays, and return their digests and bytes. New arrays are stored adjacently.

        Arrays are taken one at a time, so they need not all exist at once.
        """
        free = allocate(sum(map(aligned, sizes)))
        for array in arrays:
            data = array.view(np.uint8)
            digest = xxhash.xxh3_128_hexdigest(data.data)
            if (held := self._placed.get(digest)) is None:
                held, free = free[: len(data)], free[aligned(len(data)) :]
                held[:] = data
                self._placed[digest] = held
            yield digest, held

    def fill(self, sizes: dict[str, int], write: Callable[[str, Bytes], None]) -> dict[str, Bytes]:
        """Like `place`, for constants that `write` puts where they are to stay."""
        with self._lock:
            placed = {key: held for key in sizes if (held := self._placed.get(key)) is not None}
            new = {key: size for key, size in sizes.items() if key not in placed}
            free = allocate(sum(map(aligned, new.values())))
            for key, size in new.items():
                placed[key], free = free[:size], free[aligned(size) :]
            # Most of the time goes into the first touch of each page, which threads can share.
            with ThreadPoolExecutor(min(thread_count(None), _MOST_FILLERS)) as pool:
                each = pool.map if sum(new.values()) > HUGE_PAGE else map
                list(each(write, new, map(placed.__getitem__, new)))
            self._placed.update(placed)
            return placed
