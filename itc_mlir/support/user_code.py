"""Runs the user's Python file: a plugin, or a model, pass or metric named as `file.py:name`."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from itc_mlir.support.errors import InputError, summary
from itc_mlir.support.files import has_suffix, read_bounded

_MOST_SOURCE_BYTES = 256 << 20


def names_user_code(text: str) -> bool:
    file, _, name = text.rpartition(":")
    return has_suffix(file, ".py") and name.isidentifier()


def load_user_code(text: str, kind: str) -> Any:
    """What `file.py:name` names. As when Python runs the file, it can import its neighbours."""
    if not names_user_code(text):
        raise InputError(f"{text!r} is not of the form file.py:name")
    file, _, name = text.rpartition(":")
    sys.path.insert(0, str(Path(file).resolve().parent))
    names = vars(run_as_module(file, f"itc_file_{Path(file).stem}"))
    if name not in names:
        raise InputError(f"{file} has no {kind} {name!r}")
    return names[name]


def run_as_module(file: str, alias: str) -> ModuleType:
    """Under its own name, the file could be taken for an installed module."""
    # Cached bytecode would miss an edit that keeps the file's size and second.
    source = read_bounded(file, _MOST_SOURCE_BYTES)
    module = sys.modules[alias] = ModuleType(alias)
    module.__file__ = os.path.abspath(file)
    try:
        with blaming(file):
            exec(compile(source, module.__file__, "exec"), vars(module))
    except BaseException:
        del sys.modules[alias]
        raise
    return module


@contextmanager
def blaming(file: str) -> Iterator[None]:
    """Reports an error by the last line of the file that it passed through."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == os.path.abspath(file)]
        place = f"{file}:{lines[-1]}" if lines else file
        raise InputError(f"{place}: {type(error).__name__}: {summary(error)}") from error
