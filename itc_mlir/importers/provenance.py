"""Which file a module came from. It is kept beside the module, so that no saved IR holds a path."""

import os
import stat
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from itc_mlir.dialects import itc

_SOURCES = weakref.WeakKeyDictionary[ModuleOp, tuple[list[Path], object, object]]()


def note_source(module: ModuleOp, files: Sequence[Path]) -> None:
    """The first is the model's file, and the others hold its weights."""
    files = [file.absolute() for file in files]
    if versions := _versions(files):
        _SOURCES[module] = files, versions, _contents(module)


def unchanged_source(module: ModuleOp) -> Path | None:
    """The model's file, if both it and the module are still as they were at the import."""
    if module not in _SOURCES:
        return None
    files, versions, contents = _SOURCES[module]
    return files[0] if _versions(files) == versions and _contents(module) == contents else None


def _versions(files: Sequence[Path]) -> list[tuple[int, int, int]] | None:
    """None unless each can be read again, which a pipe cannot."""
    with suppress(OSError):
        found = [*map(os.stat, files)]
        if all(stat.S_ISREG(status.st_mode) for status in found):
            return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in found]
    return None


def _contents(module: ModuleOp) -> list[object]:
    """It refers to no op, which would keep the module alive. Printing would take far longer."""
    numbers, rows = dict[SSAValue, int](), list[object]()
    for op in module.walk():
        operands = [numbers.setdefault(value, len(numbers)) for value in op.operands]
        results = [(numbers.setdefault(value, len(numbers)), value.type) for value in op.results]
        stated = _digest(op) if isinstance(op, itc.ParameterOp) else dict(op.properties)
        rows.append((op.name, operands, results, stated, dict(op.attributes)))
    return rows


def _digest(op: itc.ParameterOp) -> int | None:
    if (array := op.weight.data.array) is None:
        return None
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
