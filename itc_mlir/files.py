"""Bounded file input, and atomic file output."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from itc_mlir.errors import FormatError

PathLike = str | os.PathLike[str]


def read_bounded(path: PathLike, most_bytes: int) -> bytes:
    """A whole file or pipe, unless it is longer than that."""
    data = bytearray()
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            while size <= most_bytes and (chunk := file.read(1 << 20)):
                data += chunk
                size = len(data)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
    if size > most_bytes:
        raise FormatError(f"{path} is past the limit of {most_bytes:,} bytes")
    return bytes(data)


@contextmanager
def replacing(path: PathLike, durable: bool = True) -> Iterator[Path]:
    """Give a temporary path to write, which replaces `path` only if the block succeeds.

    A file that need not outlast a power cut, because damage to it is noticed and costs only time,
    can do without `durable` and its wait for the disk.
    """
    final = Path(os.path.realpath(path))
    temporary = final.parent / f".itc-{secrets.token_hex(6)}.tmp"
    try:
        try:
            yield temporary
            if durable:
                with temporary.open("rb") as written:
                    os.fsync(written.fileno())
            temporary.replace(final)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise FormatError(f"cannot write {path}: {error.strerror or error}") from error
