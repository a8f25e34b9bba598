"""A language model with its tokenizer and its chat template."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

import msgspec

from itc_mlir.runtime.artifact import Artifact, write_artifact
from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.llm.generation import Facts, LanguageModel, checked_facts
from itc_mlir.runtime.pipelines.answers import AnswerText
from itc_mlir.runtime.pipelines.templates import render
from itc_mlir.runtime.pipelines.text import Saved, checked_text, tokenizer_of
from itc_mlir.support.errors import InputError
from itc_mlir.support.files import PathLike
from itc_mlir.support.forking import new_lock

Messages = Sequence[Mapping[str, Any]]

_LONG_TEXT, _TURN = 1 << 16, new_lock()
"""Tokenizing takes hundreds of bytes for each character, so long texts take turns."""


class SavedChat(Saved, frozen=True):
    template: str | None
    special_tokens: dict[str, Any]
    facts: Facts


class Piece(NamedTuple):
    text: str
    token: int | None
    """None in the last piece."""
    ending: str | None = None
    """In the last piece, "stop" or "length"."""


class ChatModel(LanguageModel):
    """It has all the members of a language model too."""

    KIND = "generation pipeline"

    def __init__(self, programs: Mapping[str, Executable], saved: SavedChat) -> None:
        super().__init__(programs, saved.facts)
        self._saved, self.tokenizer = saved, tokenizer_of(saved)
        self.has_template = saved.template is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.programs, self._saved)

    @classmethod
    def load(cls, artifact: Artifact) -> "ChatModel":
        saved = msgspec.convert(artifact.metadata, SavedChat)
        checked_facts(artifact.executables, saved.facts)
        return cls(artifact.executables, saved)

    def save(self, path: PathLike) -> None:
        write_artifact(path, Artifact(self.KIND, self.programs, self._saved))

    def chat(self, messages: Messages, max_new_tokens: int | None = None, **options: Any) -> str:
        """The next answer. It takes `answer`'s options."""
        pieces = self.answer(self.chat_ids(messages), max_new_tokens, **options)
        return "".join(piece.text for piece in pieces)

    def chat_ids(self, messages: Messages) -> list[int]:
        if self._saved.template is None:
            raise InputError("the checkpoint has no chat template, so it can only continue a text")
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError("messages must be a list of at least one message")
        for number, message in enumerate(messages):
            for key in "role", "content":
                value = message.get(key) if isinstance(message, Mapping) else None
                checked_text(value, f"the {key} of message {number}")
        text = render(self._saved.template, messages, self._saved.special_tokens)
        return self._ids(text, with_special=False)

    def text_ids(self, text: str) -> list[int]:
        return self._ids(checked_text(text, "the prompt"), with_special=True)

    def _ids(self, text: str, with_special: bool) -> list[int]:
        with _TURN if len(text) > _LONG_TEXT else nullcontext():
            return self.tokenizer.encode_batch_fast([text], add_special_tokens=with_special)[0].ids

    def answer(
        self,
        ids: Sequence[int],
        max_new_tokens: int | None = None,
        goes_on: bool = False,
        **options: Any,
    ) -> Generator[Piece, None, None]:
        """A piece of text for each token, and a last one. It takes `stream`'s options.

        It also follows `stop_strings`. Where nothing sets a limit, it may fill `max_length`.
        With `goes_on`, the ids are a text to continue, and not a conversation.
        """
        merged = {**self.settings, **options}
        text = AnswerText(self.tokenizer, merged.get("stop_strings"), goes_on)
        if max_new_tokens is None and not (
            merged.get("max_new_tokens") or merged.get("max_length")
        ):
            max_new_tokens = max(1, self.max_length - len(ids))
        # The tokenizer adds no padding, so every id is a part of the text.
        options |= {"stop_strings": None, "pad_token_id": None}
        return _pieces(self.stream(ids, max_new_tokens, **options), text)


def _pieces(tokens: Generator[int, None, bool], text: AnswerText) -> Generator[Piece, None, None]:
    is_ended = False
    with closing(tokens):
        try:
            while not text.is_stopped:
                yield Piece(text.add(token := next(tokens)), token)
        except StopIteration as end:
            is_ended = end.value
    yield Piece(text.finish(), None, "stop" if is_ended or text.is_stopped else "length")
