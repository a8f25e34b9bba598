"""Keeps Python's garbage collector away from the objects that were there before a compile."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_ONLY = 500_000, 1 << 30, 1 << 30


@contextmanager
def collecting_late() -> Iterator[None]:
    """A full pass visits all of PyTorch's objects too, which takes a good part of a second.

    IR is cyclic, so the block ends with one pass over its own objects, which frees their weights.
    """
    before = gc.get_threshold()
    if before == _YOUNG_ONLY:
        yield
        return
    gc.set_threshold(*_YOUNG_ONLY)
    try:
        yield
    finally:
        gc.collect(1)
        gc.set_threshold(*before)
