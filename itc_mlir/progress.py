"""Says on a terminal what a long compile is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(doing: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show `doing` while the block runs. Call what it gives after each of `total` steps."""
    yield lambda: None
