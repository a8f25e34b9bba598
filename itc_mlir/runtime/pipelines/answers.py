"""Turns an answer's ids into text as they come, up to a stop text."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from itc_mlir.support.errors import InputError


def text_after_others(tokenizer: Tokenizer, ids: Sequence[int], skip_special: bool = True) -> str:
    """Some tokenizers drop the space at the start of a text, so a letter is put before these."""
    anchor = _anchor(tokenizer)
    return tokenizer.decode([*anchor, *ids], skip_special)[
        len(tokenizer.decode(anchor, skip_special)) :
    ]


def _anchor(tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode("a", add_special_tokens=False).ids


class AnswerText:
    """The pieces that `add` and `finish` give join to `text`."""

    def __init__(
        self, tokenizer: Tokenizer, stops: str | Sequence[str] | None = None, goes_on: bool = False
    ) -> None:
        """If it `goes_on` from a text, it keeps its first space."""
        listed: Any = stops if isinstance(stops, list | tuple) else [stops] * (stops is not None)
        self._stops: Sequence[str] = listed
        if not all(isinstance(stop, str) and stop for stop in self._stops):
            raise InputError(f"stop_strings must be texts that are not empty, not {stops!r}")
        self._tokenizer, self.text, self.is_stopped, self._shown = tokenizer, "", False, 0
        self._begin(goes_on)

    def _begin(self, goes_on: bool) -> None:
        self._stream = DecodeStream(_anchor(self._tokenizer) * goes_on, skip_special_tokens=True)
        self._ids, self._start, self._goes_on = list[int](), len(self.text), goes_on

    def add(self, token: int) -> str:
        """The text that is now certain. Its end may yet turn out to be the start of a stop."""
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # A broken character spoils the bytes before it, which are given already.
            self._extend("\ufffd")
            self._begin(goes_on=True)
            piece = self._stream.step(self._tokenizer, token)
        self._ids.append(token)
        self._extend(piece or "")
        begun = (
            n for stop in self._stops for n in range(1, len(stop)) if self.text.endswith(stop[:n])
        )
        return self._up_to(len(self.text) - max(begun, default=0))

    def finish(self) -> str:
        """The rest, with any half of a character."""
        if not self.is_stopped:
            decode = (
                partial(text_after_others, self._tokenizer)
                if self._goes_on
                else self._tokenizer.decode
            )
            self._extend(decode(self._ids)[len(self.text) - self._start :])
        return self._up_to(len(self.text))

    def _extend(self, piece: str) -> None:
        self.text += piece
        if ends := [end for stop in self._stops if (end := self.text.find(stop, self._shown)) >= 0]:
            self.text, self.is_stopped = self.text[: min(ends)], True

    def _up_to(self, end: int) -> str:
        start, self._shown = self._shown, max(end, self._shown)
        return self.text[start:end]
