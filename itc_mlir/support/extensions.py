"""Loads plugins, and holds what they have registered through `itc_mlir.plugins`."""

import importlib
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from itc_mlir.support.errors import InputError, ItcError
from itc_mlir.support.user_code import run_as_module

OPS: dict[str, Any] = {}
PASSES: dict[str, Any] = {}
PASSES_WHEN_COMPILING: dict[str, Any] = {}
CONVERTERS: dict[str, Callable[..., Any]] = {}

_source_digests: dict[str, str] = {}


def load_plugin(name: str | os.PathLike[str]) -> None:
    """Load a plugin that no entry point announces. `name` is a `.py` file or a module's name."""
    name = os.fspath(name)
    with _loading(name):
        if not name.lower().endswith(".py"):
            importlib.import_module(name)
            return
        alias = f"itc_plugin_{xxhash.xxh3_64_hexdigest(Path(name).read_bytes())}"
        if alias not in sys.modules:
            run_as_module(name, alias)


@cache
def load_installed() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group="itc_mlir.plugins"):
        with _loading(entry.value):
            entry.load()


def note_source(registered: Any) -> None:
    """Remember the package that defines it, since its code decides what the compiler generates."""
    package = sys.modules.get(registered.__module__.partition(".")[0])
    files = [
        file for folder in getattr(package, "__path__", ()) for file in Path(folder).rglob("*.py")
    ]
    files = sorted(files) or [Path(getattr(package, "__file__", None) or "")]
    # What is typed into a notebook has no file, so no other process may use its cache entries.
    source = b"".join(file.read_bytes() if file.is_file() else uuid.uuid4().bytes for file in files)
    _source_digests[registered.__qualname__ + registered.__module__] = xxhash.xxh3_128_hexdigest(
        source
    )


def plugin_digests() -> list[tuple[str, str]]:
    load_installed()
    return [*_source_digests.items()]


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, ItcError) else f"{type(error).__name__}: {error}"
        raise InputError(f"cannot load the plugin {name}: {cause}") from error
