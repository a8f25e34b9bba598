"""The disk cache's folder. A cache that cannot be read or written only costs time.

Whoever can write to it can run code as this user, so it is used only if nobody else can.
"""

import os
import re
import warnings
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
from itc_mlir.support.permissions import exposure, exposure_of_ancestor

_Entry = TypeVar("_Entry")
_OURS = re.compile(r"[0-9a-f]{32,64}\.\w+")
"""An entry. Other files in the folder are not ours to delete."""
_distrusted = set[Path]()
"""The cache folders that the user has been warned of."""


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
        """None if there is no such entry, others can change it, or `read` finds it damaged."""
        if (folder := _trusted_folder(self.name)) is None:
            return None
        path = folder / f"{key}{self.suffix}"
        try:
            if exposure(path):
                return None
            entry = read(path)
        except (ItcError, OSError, KeyError, ValueError):
            return None
        with suppress(OSError):
            os.utime(path)
        return entry

    def write(self, key: str, write: Callable[[Path], None]) -> None:
        """`write` must replace the file atomically. Call `trim` after the last one."""
        if (folder := _trusted_folder(self.name)) is None:
            return
        path = folder / f"{key}{self.suffix}"
        with suppress(ItcError, OSError):
            if os.path.lexists(path) and exposure(path):
                path.unlink()
            write(path)
            path.chmod(0o600)

    def trim(self) -> None:
        if (folder := _trusted_folder(self.name)) is None:
            return
        remove_abandoned_drafts(folder)
        with suppress(OSError), os.scandir(folder) as listed:
            files = [(file.stat(), file.path) for file in listed if _OURS.fullmatch(file.name)]
            files.sort(key=lambda file: file[0].st_mtime_ns, reverse=True)
            total = 0
            for count, (status, path) in enumerate(files, 1):
                total += status.st_size
                if total > self.most_bytes or count > self.most_files:
                    Path(path).unlink(missing_ok=True)


def _trusted_folder(name: str) -> Path | None:
    """The subfolder's real path. It is made first, so that nobody can make it after the check."""
    root = Path(os.path.realpath(cache_folder()))
    folder = Path(os.path.realpath(root / name))
    for place in dict.fromkeys([*reversed(root.parents), root, *reversed(folder.parents), folder]):
        try:
            if not place.is_dir():
                place.mkdir(mode=0o700, exist_ok=True)
            reason = (exposure if place in (root, folder) else exposure_of_ancestor)(place)
        except OSError:
            return None
        if reason:
            _warn_once(root, f"{place} {reason}")
            return None
    return folder


def _warn_once(root: Path, reason: str) -> None:
    if root not in _distrusted:
        _distrusted.add(root)
        warnings.warn(
            f"the disk cache holds machine code, and is not used because {reason}\n"
            "hint: delete the cache, or set ITC_CACHE_DIR to a folder that only you can write to",
            stacklevel=1,
        )


@cache
def _compiler_digest() -> str:
    """Of the source and not of the version, which an edit in a checkout does not change."""
    from importlib.metadata import version

    hashed = xxhash.xxh3_128(repr((llvmlite.__version__, np.__version__, version("xdsl"))).encode())
    package = Path(__file__).parents[1]
    for source in sorted([*package.rglob("*.py"), *package.rglob("*.ll")]):
        hashed.update(source.read_bytes())
    return hashed.hexdigest()
