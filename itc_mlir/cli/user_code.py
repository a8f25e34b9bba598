"""A pass or a metric of the user's, named as `file.py:name`."""

import runpy
from typing import Any

from itc_mlir.support.errors import InputError


def names_user_code(text: str) -> bool:
    file, _, name = text.rpartition(":")
    return file.endswith(".py") and name.isidentifier()


def load_user_code(text: str) -> Any:
    if not names_user_code(text):
        raise InputError(f"{text!r} is not of the form file.py:name")
    file, _, name = text.rpartition(":")
    try:
        names = runpy.run_path(file)
    except Exception as error:
        raise InputError(f"cannot run {file}: {type(error).__name__}: {error}") from error
    if name not in names:
        raise InputError(f"{file} has nothing named {name!r}")
    return names[name]
