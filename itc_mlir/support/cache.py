"""The disk cache's folder. A cache that cannot be read or written only costs time."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

import llvmlite
import numpy as np
import xxhash
from platformdirs import user_cache_path

from itc_mlir.support.errors import ItcError
from itc_mlir.support.extensions import plugin_digests
from itc_mlir.support.files import remove_abandoned_drafts

_Entry = TypeVar("_Entry")
_OURS = re.compile(r"[0-9a-f]{32,64}\.\w+")
"""An entry. Other files in the folder are not ours to delete."""


def cache_folder() -> Path:
    return Path(os.environ.get("ITC_CACHE_DIR") or user_cache_path("itc"))


def cache_key(*parts: object) -> str:
    """A name for the parts, whose `repr` must tell them apart, under this very compiler."""
    return xxhash.xxh3_128_hexdigest(repr((_compiler_digest(), plugin_digests(), parts)).encode())


@dataclass
class Shelf:
    """A subfolder that keeps the most recently used files that fit."""

    name: str
    suffix: str
    most_bytes: int
    most_files: int

    def read(self, key: str, read: Callable[[Path], _Entry]) -> _Entry | None:
        """None if there is no such entry, or `read` finds it damaged."""
        path = self._path(key)
        try:
            entry = read(path)
        except (ItcError, OSError, KeyError, ValueError):
            return None
        with suppress(OSError):
            os.utime(path)
        return entry

    def write(self, key: str, write: Callable[[Path], None]) -> None:
        """`write` must replace the file atomically. Call `trim` after the last one."""
        with suppress(ItcError, OSError):
            # Whoever can write here can run code as this user.
            self._path(key).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write(self._path(key))

    def trim(self) -> None:
        remove_abandoned_drafts(cache_folder() / self.name)
        with suppress(OSError), os.scandir(cache_folder() / self.name) as listed:
            files = [(file.stat(), file.path) for file in listed if _OURS.fullmatch(file.name)]
            files.sort(key=lambda file: file[0].st_mtime_ns, reverse=True)
            total = 0
            for count, (status, path) in enumerate(files, 1):
                total += status.st_size
                if total > self.most_bytes or count > self.most_files:
                    Path(path).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return cache_folder() / self.name / f"{key}{self.suffix}"


@cache
def _compiler_digest() -> str:
    """Of the source and not of the version, which an edit in a checkout does not change."""
    from importlib.metadata import version

    hashed = xxhash.xxh3_128(repr((llvmlite.__version__, np.__version__, version("xdsl"))).encode())
    package = Path(__file__).parents[1]
    for source in sorted([*package.rglob("*.py"), *package.rglob("*.ll")]):
        hashed.update(source.read_bytes())
    return hashed.hexdigest()
