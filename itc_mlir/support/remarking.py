"""Remarks, in which passes say why they left an op as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Remark:
    """`str(remark)` is one line."""

    op: str
    """The op's name, such as `itc.relu`."""
    message: str
    module: str = ""
    """The path of the PyTorch module that the op came from."""
    file: str = ""
    line: int = 0
    column: int = 0
    """It is 0 unless the place is in MLIR text."""

    @property
    def text(self) -> str:
        return f"{self.op}{f' in {self.module}' if self.module else ''} {self.message}"

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part)
        return f"{place}{': ' if place else ''}remark: {self.text}"


_listeners = ContextVar[tuple[list[Remark], ...]]("listeners", default=())


@contextmanager
def remarks() -> Iterator[list[Remark]]:
    """Collect the remarks of every pass, quantization and compile inside the `with` block.

    A compile inside the block does not start from the disk cache, so that its passes run.
    """
    collected = list[Remark]()
    token = _listeners.set((*_listeners.get(), collected))
    try:
        yield collected
    finally:
        _listeners.reset(token)


def is_listening() -> bool:
    return bool(_listeners.get())


def publish(remark: Remark) -> None:
    for collected in _listeners.get():
        if remark not in collected:
            collected.append(remark)
