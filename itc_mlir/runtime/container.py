"""A file of one header and many blobs, in which every byte is checked.

    magic (8 bytes), version (4), size of the table and header (4), their CRC-32 (4)
    table: the number of blobs (4), then each one's size (8) and XXH3 checksum (8)
    header, then the blobs, each after the zeros that bring it to a multiple of 64 bytes

Integers are little-endian. Version 1 has a CRC-32 (4) for each blob and no zeros, so its blobs can
be read but not mapped.
"""

import os
import stat
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import BinaryIO

import numpy as np
import xxhash

from itc_mlir.runtime.memory import Bytes
from itc_mlir.support.errors import FormatError
from itc_mlir.support.files import PathLike, replacing

VERSION = 2
MOST_HEADER_BYTES = 256 << 20

_MAGIC = b"\x89ITC\r\n\x1a\n"
_START, _COUNT = struct.Struct("<8sIII"), struct.Struct("<I")
_ENTRY = {1: struct.Struct("<QI"), 2: struct.Struct("<QQ")}
_ALIGNMENT = {1: 1, 2: 64}
_CHUNK = 256 << 10
"""Small enough to be still in the cache when it is summed."""


@dataclass(frozen=True)
class Blob:
    offset: int
    size: int
    checksum: int
    zeros_before: int

    def within(self, file: Bytes) -> Bytes:
        return file[self.offset : self.offset + self.size]


def checksum_of(chunks: Iterable[memoryview], version: int = VERSION) -> int:
    if version == 1:
        return reduce(lambda checksum, chunk: zlib.crc32(chunk, checksum), chunks, 0)
    hashed = xxhash.xxh3_64()
    for chunk in chunks:
        hashed.update(chunk)
    return hashed.intdigest()


def write_container(
    path: PathLike, header: bytes, blobs: Sequence[memoryview], durable: bool = True
) -> None:
    entries = (_ENTRY[VERSION].pack(blob.nbytes, checksum_of([blob])) for blob in blobs)
    front = b"".join([_COUNT.pack(len(blobs)), *entries, header])
    if len(front) > MOST_HEADER_BYTES:
        raise FormatError(f"cannot write {path}: its header is over {MOST_HEADER_BYTES:,} bytes")
    with replacing(path, durable) as temporary, temporary.open("wb") as file:
        file.writelines([_START.pack(_MAGIC, VERSION, len(front), zlib.crc32(front)), front])
        for blob in blobs:
            file.writelines([bytes(-file.tell() % _ALIGNMENT[VERSION]), blob])


@contextmanager
def open_container(path: PathLike) -> Iterator["Container"]:
    """Open a container. Blobs that the `with` block does not read are checked when it exits."""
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
        self.file, self.name = file, name
        self.length = os.fstat(file.fileno()).st_size
        self.version, front = self._read_front()
        entry = _ENTRY[self.version]
        end = _COUNT.size + entry.size * int.from_bytes(front[: _COUNT.size], "little")
        if end > len(front):
            raise self.corrupt("its table is longer than its header")
        self.header = front[end:]
        self._blobs, position = list[Blob](), file.tell()
        for size, checksum in entry.iter_unpack(front[_COUNT.size : end]):
            zeros = -position % _ALIGNMENT[self.version]
            self._blobs.append(Blob(position + zeros, size, checksum, zeros))
            position += zeros + size
        self._unread = set(range(len(self)))
        self._require_length(position)
        if extra := self.length - position:
            raise self.corrupt(f"{extra:,} bytes follow its end")

    def __len__(self) -> int:
        return len(self._blobs)

    def blob(self, number: int) -> Blob:
        if not 0 <= number < len(self):
            raise self.corrupt(f"it has no section {number}")
        return self._blobs[number]

    def read(self, number: int) -> bytes:
        destination = np.empty(self.blob(number).size, np.uint8)
        self.read_into(number, destination)
        return destination.tobytes()

    def read_into(self, number: int, destination: Bytes | None) -> None:
        """Without a destination, the blob is only checked."""
        self.check(number, self._chunks(self.blob(number), destination))

    def check(self, number: int, chunks: Iterable[memoryview]) -> None:
        blob = self.blob(number)
        zeros = os.pread(self.file.fileno(), blob.zeros_before, blob.offset - blob.zeros_before)
        if any(zeros) or checksum_of(chunks, self.version) != blob.checksum:
            raise self.corrupt(f"the checksum of section {number} does not match")
        self._unread.discard(number)

    def check_unread(self) -> None:
        for number in sorted(self._unread):
            self.read_into(number, None)

    def corrupt(self, reason: str) -> FormatError:
        return FormatError(f"{self.name} is corrupt: {reason}")

    def _chunks(self, blob: Blob, destination: Bytes | None) -> Iterator[memoryview]:
        spare = np.empty(_CHUNK, np.uint8)
        for start in range(0, blob.size, _CHUNK):
            room = spare if destination is None else destination[start:]
            chunk = room[: min(blob.size - start, _CHUNK)].data
            if os.preadv(self.file.fileno(), [chunk], blob.offset + start) != len(chunk):
                raise FormatError(f"{self.name} was truncated while it was being read")
            yield chunk

    def _read_front(self) -> tuple[int, bytes]:
        start = self.file.read(_START.size)
        if not start:
            raise FormatError(f"{self.name} is empty")
        if not _MAGIC.startswith(start[: len(_MAGIC)]):
            raise FormatError(f"{self.name} is not an ITC artifact, or its start is corrupt")
        self._require_length(_START.size)
        _, version, size, checksum = _START.unpack(start.ljust(_START.size))
        if version > VERSION:
            raise FormatError(
                f"{self.name} has format version {version}, which is newer than the version "
                f"{VERSION} that this ITC reads\nhint: upgrade ITC, or compile the model again"
            )
        if version < 1 or size > MOST_HEADER_BYTES:
            raise self.corrupt(f"it claims version {version} and a header of {size:,} bytes")
        self._require_length(_START.size + size)
        front = self.file.read(size)
        if zlib.crc32(front) != checksum:
            raise self.corrupt("the checksum of its header does not match")
        return version, front

    def _require_length(self, needed: int) -> None:
        if self.length < needed:
            raise FormatError(
                f"{self.name} is truncated: it has {self.length:,} bytes, and needs {needed:,}"
            )
