"""Reads JSON, and says in which entry it is broken."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from itc_mlir.support.errors import FormatError, InputError
from itc_mlir.support.files import PathLike

_ENTRY = re.compile(r'"name"\s*:\s*"([^"]*)"|"([^"]*)"\s*:\s*[\[{]')


def read_object(path: PathLike, fields: Collection[str] = ()) -> dict[str, Any]:
    """`fields` are the keys that belong to the format, and so do not name an entry."""

    def without_contradictions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict[str, Any]()
        for key, value in pairs:
            if (first := members.setdefault(key, value)) is not value and first != value:
                raise FormatError(f"{path}: {key!r} is given twice, with different values")
        return members

    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a file's path, not {type(path).__name__}")
    try:
        document = json.loads(Path(path).read_bytes(), object_pairs_hook=without_contradictions)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from error
    except json.JSONDecodeError as error:
        found = _ENTRY.findall(error.doc[: error.pos])
        names = [name or key for name, key in found if key not in fields]
        place = f" in or after the entry {names[-1]!r}" if names else ""
        raise FormatError(f"{path} is cut short or is not JSON{place}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON: {error}") from error
    if not isinstance(document, dict):
        raise FormatError(f"{path} must hold one JSON object")
    return document
