"""Compiled programs on disk, so that an unchanged model is not compiled again."""

import hashlib
import io
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.dialects.itc import ParameterOp
from itc_mlir.errors import ItcError
from itc_mlir.runtime import Executable
from itc_mlir.runtime.artifact import Artifact, read_artifact, write_artifact
from itc_mlir.runtime.memory import PackedWeights
from itc_mlir.storage import print_module
from itc_mlir.targets import Target

MOST_BYTES = 4 << 30
MOST_FILES = 1000


def cache_folder() -> Path:
    return Path(os.environ.get("ITC_CACHE_DIR") or user_cache_path("itc"))


def cached(
    module: ModuleOp,
    target: Target,
    threads: int,
    weights: PackedWeights,
    build: Callable[[], Executable],
) -> Executable:
    """What `build` gave for this module before, or else gives now.

    A cache that cannot be read or written only costs time, so its faults are not reported.
    """
    key = _key(module, target, threads)
    path = cache_folder() / "programs" / f"{key}.itc"
    with suppress(ItcError, OSError, KeyError):
        executable = read_artifact(path, threads, target.name, weights).executables[key]
        with suppress(OSError):
            os.utime(path)
        return executable
    executable = build()
    size = sum(constant.nbytes for constant in executable.program.constants)
    if size <= MOST_BYTES // 2:
        with suppress(ItcError, OSError):
            # Whoever can write here can run code as this user.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_artifact(path, Artifact("cache", {key: executable}), with_llvm_ir=True)
            _evict(path.parent)
    return executable


def _key(module: ModuleOp, target: Target, threads: int) -> str:
    text = io.StringIO()
    print_module(module, text)
    digests = [op.weight.data.digest for op in module.walk() if isinstance(op, ParameterOp)]
    parts = (_compiler_digest(), target, threads, digests, text.getvalue())
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def _compiler_digest() -> str:
    """Of the source and not of the version, which an edit in a checkout does not change."""
    hashed = hashlib.sha256(repr([*map(version, ("llvmlite", "numpy", "xdsl"))]).encode())
    package = Path(__file__).parents[1]
    for source in sorted([*package.rglob("*.py"), *package.rglob("*.ll")]):
        hashed.update(source.read_bytes())
    return hashed.hexdigest()


def _evict(folder: Path) -> None:
    """Keep the most recently used files that fit. What a killed writer left counts as well."""
    files = [(path, path.stat()) for path in folder.iterdir()]
    files.sort(key=lambda file: file[1].st_mtime_ns, reverse=True)
    total = 0
    for count, (path, status) in enumerate(files, 1):
        total += status.st_size
        if total > MOST_BYTES or count > MOST_FILES:
            path.unlink(missing_ok=True)
