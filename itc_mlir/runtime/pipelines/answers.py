"""Turns an answer's ids into text as they come, up to a stop text."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from itc_mlir.support.errors import InputError


class AnswerText:
    """The pieces that `add` and `finish` give join to `text`."""

    def __init__(self, tokenizer: Tokenizer, stops: str | Sequence[str] | None = None) -> None:
        listed: Any = stops if isinstance(stops, list | tuple) else [stops] * (stops is not None)
        self._stops: Sequence[str] = listed
        if not all(isinstance(stop, str) and stop for stop in self._stops):
            raise InputError(f"stop_strings must be texts that are not empty, not {stops!r}")
        self._tokenizer, self._stream = tokenizer, DecodeStream(skip_special_tokens=True)
        self.ids, self.text, self.is_stopped, self._shown = list[int](), "", False, 0

    def add(self, token: int) -> str:
        """The text that is now certain. Its end may yet turn out to be the start of a stop."""
        self.ids.append(token)
        self._extend(self._stream.step(self._tokenizer, token) or "")
        begun = (
            n for stop in self._stops for n in range(1, len(stop)) if self.text.endswith(stop[:n])
        )
        return self._up_to(len(self.text) - max(begun, default=0))

    def finish(self) -> str:
        """The rest, with any half of a character."""
        if not self.is_stopped:
            self._extend(self._tokenizer.decode(self.ids)[len(self.text) :])
        return self._up_to(len(self.text))

    def _extend(self, piece: str) -> None:
        self.text += piece
        if ends := [end for stop in self._stops if (end := self.text.find(stop, self._shown)) >= 0]:
            self.text, self.is_stopped = self.text[: min(ends)], True

    def _up_to(self, end: int) -> str:
        start, self._shown = self._shown, max(end, self._shown)
        return self.text[start:end]
