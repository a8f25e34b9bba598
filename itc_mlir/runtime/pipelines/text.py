"""What every pipeline needs: a tokenizer from its JSON, and checks of a caller's strings."""

from typing import Any

import msgspec
from tokenizers import Tokenizer

from itc_mlir.support.errors import InputError

VERSION = 1
"""Of what a pipeline keeps beside its programs."""


class Saved(msgspec.Struct, frozen=True, kw_only=True):
    tokenizer: str
    """In the JSON of the `tokenizers` library, with the checkpoint's truncation."""
    version: int = VERSION

    def __post_init__(self) -> None:
        if self.version != VERSION:
            raise ValueError(
                f"its pipeline has version {self.version}, and this ITC reads {VERSION}"
            )


def tokenizer_of(saved: Saved) -> Tokenizer:
    try:
        return Tokenizer.from_str(saved.tokenizer)
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"its tokenizer cannot be read: {error}") from error


def checked_text(text: Any, subject: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{subject} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeError as error:
        raise InputError(f"{subject} is not valid Unicode: {error}") from error
    return text
