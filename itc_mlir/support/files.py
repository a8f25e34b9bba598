"""Bounded file input, and atomic file output."""

import errno
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from itc_mlir.support.errors import FormatError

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


def has_suffix(path: PathLike, *suffixes: str) -> bool:
    """In any letter case."""
    return os.fspath(path).lower().endswith(suffixes)


@contextmanager
def replacing(path: PathLike, durable: bool = True) -> Iterator[Path]:
    """Give a temporary path to write, which replaces `path` only if the block succeeds.

    The file keeps its permissions, and a pipe or a device is written into. A file that need not
    outlast a power cut, because damage to it is noticed and costs only time, can do without
    `durable` and its wait for the disk.
    """
    final = Path(os.path.realpath(path))
    is_stream = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    try:
        with _draft(Path(tempfile.gettempdir()) if is_stream else final.parent) as draft:
            usual_mode = draft.stat().st_mode
            yield draft
            if is_stream:
                _pour(draft, path)
                return
            # Some writers make a private file, whatever the umask, and a linker an executable one.
            new_mode = usual_mode | draft.stat().st_mode & 0o111
            with draft.open("r+b") as written:
                draft.chmod(stat.S_IMODE(final.stat().st_mode if final.exists() else new_mode))
                if durable:
                    os.fsync(written.fileno())
            draft.replace(final)
    except OSError as error:
        raise FormatError(f"cannot write {path}: {error.strerror or error}") from error
    if durable:
        remove_abandoned_drafts(final.parent)


def remove_abandoned_drafts(folder: Path) -> None:
    """Those of writers that were killed. A writer locks its folder before it puts a file there."""
    for holder in folder.glob(f".itc-{'[0-9a-f]' * 12}.tmp"):
        with suppress(OSError):
            if any(holder.iterdir()):
                with _locked(holder):
                    shutil.rmtree(holder)


@contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    """An empty file in a folder of its own, which also takes what other writers put beside it."""
    holder = folder / f".itc-{secrets.token_hex(6)}.tmp"
    holder.mkdir(mode=0o700)
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, holder, ignore_errors=True)
        with suppress(OSError):  # Where there are no locks, nothing counts as abandoned.
            stack.enter_context(_locked(holder))
        (draft := holder / "draft").touch()
        yield draft


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)  # Windows refuses this, before it needs fcntl.
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _pour(draft: Path, stream: PathLike) -> None:
    try:
        descriptor = os.open(stream, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        raise FormatError(f"cannot write {stream}: it is no file, and nothing reads it") from error
    os.set_blocking(descriptor, True)
    with open(descriptor, "wb") as sink, draft.open("rb") as source:
        shutil.copyfileobj(source, sink)
