"""A file of one header and many blobs, in which every byte is checked.

    magic (8 bytes), version (4), size of the table and header (4), their CRC-32 (4)
    table: the number of blobs (4), then each one's size (8) and CRC-32 (4)
    header, then the blobs

Integers are little-endian. Blobs are read and not mapped: a mapped file gets no huge pages, and
kills the process when it is truncated.
"""

import os
import stat
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from itc_mlir.errors import FormatError
from itc_mlir.files import PathLike, replacing
from itc_mlir.runtime.memory import Bytes

VERSION = 1
MOST_HEADER_BYTES = 256 << 20

_MAGIC = b"\x89ITC\r\n\x1a\n"
_START, _COUNT, _ENTRY = struct.Struct("<8sIII"), struct.Struct("<I"), struct.Struct("<QI")
_CHUNK = 256 << 10
"""Small enough to be still in the cache when it is summed."""


def write_container(path: PathLike, header: bytes, blobs: Sequence[memoryview]) -> None:
    entries = (_ENTRY.pack(blob.nbytes, zlib.crc32(blob)) for blob in blobs)
    front = b"".join([_COUNT.pack(len(blobs)), *entries, header])
    if len(front) > MOST_HEADER_BYTES:
        raise FormatError(f"cannot write {path}: its header is over {MOST_HEADER_BYTES:,} bytes")
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(
            [_START.pack(_MAGIC, VERSION, len(front), zlib.crc32(front)), front, *blobs]
        )


@contextmanager
def open_container(path: PathLike) -> Iterator["Container"]:
    """The blobs that the block does not read are checked as it ends."""
    try:
        # Opening a pipe would wait for a writer.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FormatError(f"cannot read {path}: it is not a regular file")
        with open(path, "rb") as file:
            container = Container(file, str(path))
            yield container
            container.check_unread()
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from error


class Container:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self._length = os.fstat(file.fileno()).st_size
        front = self._read_front()
        end = _COUNT.size + _ENTRY.size * int.from_bytes(front[: _COUNT.size], "little")
        if end > len(front):
            raise self.corrupt("its table is longer than its header")
        self.header = front[end:]
        self._entries: list[tuple[int, int]] = list(_ENTRY.iter_unpack(front[_COUNT.size : end]))
        self._offsets = list(accumulate((size for size, _ in self._entries), initial=file.tell()))
        self._unread = set(range(len(self)))
        self._require_length(self._offsets[-1])
        if extra := self._length - self._offsets[-1]:
            raise self.corrupt(f"{extra:,} bytes follow its end")

    def __len__(self) -> int:
        return len(self._entries)

    def size(self, number: int) -> int:
        if not 0 <= number < len(self):
            raise self.corrupt(f"it has no section {number}")
        return self._entries[number][0]

    def read(self, number: int) -> bytes:
        destination = np.empty(self.size(number), np.uint8)
        self.read_into(number, destination)
        return destination.tobytes()

    def read_into(self, number: int, destination: Bytes | None) -> None:
        """Without a destination, the blob is only checked."""
        size, checksum = self.size(number), 0
        spare = np.empty(_CHUNK, np.uint8)
        self._file.seek(self._offsets[number])
        for start in range(0, size, _CHUNK):
            chunk = (spare if destination is None else destination[start:])[: size - start][:_CHUNK]
            if self._file.readinto(chunk.data) != len(chunk):  # pyright: ignore[reportAttributeAccessIssue]
                raise FormatError(f"{self._name} was truncated while it was being read")
            checksum = zlib.crc32(chunk.data, checksum)
        if checksum != self._entries[number][1]:
            raise self.corrupt(f"the checksum of section {number} does not match")
        self._unread.discard(number)

    def check_unread(self) -> None:
        for number in sorted(self._unread):
            self.read_into(number, None)

    def corrupt(self, reason: str) -> FormatError:
        return FormatError(f"{self._name} is corrupt: {reason}")

    def _read_front(self) -> bytes:
        start = self._file.read(_START.size)
        if not start:
            raise FormatError(f"{self._name} is empty")
        if not _MAGIC.startswith(start[: len(_MAGIC)]):
            raise FormatError(f"{self._name} is not an ITC artifact, or its start is corrupt")
        self._require_length(_START.size)
        _, version, size, checksum = _START.unpack(start.ljust(_START.size))
        if version > VERSION:
            raise FormatError(
                f"{self._name} has format version {version}, which is newer than the version "
                f"{VERSION} that this ITC reads\nhint: upgrade ITC, or compile the model again"
            )
        if version < 1 or size > MOST_HEADER_BYTES:
            raise self.corrupt(f"it claims version {version} and a header of {size:,} bytes")
        self._require_length(_START.size + size)
        front = self._file.read(size)
        if zlib.crc32(front) != checksum:
            raise self.corrupt("the checksum of its header does not match")
        return front

    def _require_length(self, needed: int) -> None:
        if self._length < needed:
            raise FormatError(
                f"{self._name} is truncated: it has {self._length:,} bytes, and needs {needed:,}"
            )
