"""Takes a tokenizer out of transformers."""

from typing import Any

from tokenizers import Tokenizer

from itc_mlir.support.errors import UnsupportedError

TRIALS = (
    "A compiler turns one language into another, and checks the program as it goes.",
    "  Spaces around it, CAPITALS,\ta tab\nand a new line. ",
    "Ça coûte 5 € 🙂, 東京で。",
    "",
)
"""Texts on which a pipeline must find the same tokens as the checkpoint's library."""


def plain_tokenizer(tokenizer: Any) -> Tokenizer:
    """A copy that neither pads nor truncates."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnsupportedError(
            f"the tokenizer {type(tokenizer).__name__} is not one of the tokenizers library, "
            "so it cannot be saved"
        )
    plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    plain.no_padding()
    plain.no_truncation()
    return plain


def require_same_tokens(ours: Any, theirs: Any, given: Any) -> None:
    if ours != theirs:
        raise UnsupportedError(
            "the checkpoint's library does more to a text than its tokenizer and its template do, "
            f"and finds other tokens in {str(given)[:80]!r}"
        )
