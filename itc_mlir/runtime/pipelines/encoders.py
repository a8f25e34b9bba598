"""Pipelines that give one result for each text, or for each pair of texts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, ClassVar, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from itc_mlir.runtime.artifact import Artifact, write_artifact
from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.pipelines.text import Saved, checked_text, tokenizer_of
from itc_mlir.support.errors import InputError
from itc_mlir.support.files import PathLike

Results = NDArray[np.float32]

_MOST_TOKENS = 1024
"""In one run. More gain nothing, and this bounds the memory that a run takes."""
_MOST_PADDING = 16
"""In one run of a program that computes it. Starting another costs about as much."""


class SavedEncoder(Saved, frozen=True):
    inputs: tuple[Literal["ids", "type_ids", "attention_mask"], ...]
    """The field of an `Encoding` that each input of the program takes."""
    pad_id: int
    prompts: dict[str, str]
    default_prompt: str | None


class Encoder:
    """It is thread-safe. A text that is too long is cut as the checkpoint's library cuts it."""

    KIND: ClassVar[str]

    def __init__(self, program: Executable, saved: SavedEncoder) -> None:
        if [(len(x.shape), x.dtype) for x in program.inputs] != [(2, np.int64)] * len(saved.inputs):
            raise ValueError("its program does not take its tokenizer's results")
        self._program, self._saved, self._tokenizer = program, saved, tokenizer_of(saved)
        self.max_length: int = (self._tokenizer.truncation or {})["max_length"]

    @classmethod
    def load(cls, artifact: Artifact) -> Self:
        return cls(artifact.executables["model"], msgspec.convert(artifact.metadata, SavedEncoder))

    def save(self, path: PathLike) -> None:
        write_artifact(path, Artifact(self.KIND, {"model": self._program}, self._saved))

    def run(self, encodings: Sequence[Encoding]) -> Results:
        """Unless the program packs its tokens, only texts of about one length run together."""
        most_padding = _MOST_TOKENS if self._program.program.axes.bounds else _MOST_PADDING
        results = np.empty((len(encodings), *self._program.outputs[0].shape[1:]), np.float32)
        for numbers in _batches([len(one) for one in encodings], most_padding):
            shape = len(numbers), max(1, len(encodings[numbers[0]]))
            inputs = list[NDArray[np.int64]]()
            for field in self._saved.inputs:
                inputs.append(np.full(shape, self._saved.pad_id * (field == "ids"), np.int64))
                for row, number in zip(inputs[-1], numbers, strict=True):
                    row[: len(encodings[number])] = getattr(encodings[number], field)
            (results[numbers],) = self._program(*inputs)
        return results


def _batches(lengths: Sequence[int], most_padding: int) -> Iterator[list[int]]:
    """The numbers of the texts in each run, from the longest."""
    batch, padding = list[int](), 0
    for number in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        longest = lengths[batch[0] if batch else number]
        padding += longest - lengths[number]
        if batch and (padding > most_padding or longest * (len(batch) + 1) > _MOST_TOKENS):
            yield batch
            batch, padding = [], 0
        batch.append(number)
    if batch:
        yield batch


class Embedder(Encoder):
    KIND = "embedding pipeline"

    @property
    def dimensions(self) -> int:
        return self._program.outputs[0].shape[1]

    def encode(
        self, texts: str | Iterable[str], prompt_name: str | None = None, prompt: str | None = None
    ) -> Results:
        """A row for each text, or a vector for a string, as `SentenceTransformer.encode` gives."""
        results = self.run(
            self.tokenize([texts] if isinstance(texts, str) else texts, prompt_name, prompt)
        )
        return results[0] if isinstance(texts, str) else results

    def tokenize(
        self, texts: Iterable[str], prompt_name: str | None = None, prompt: str | None = None
    ) -> list[Encoding]:
        prompts, name = self._saved.prompts, prompt_name or self._saved.default_prompt
        if name is not None and name not in prompts:
            raise InputError(f"prompt_name must be one of {sorted(prompts)}, not {name!r}")
        prefix = (
            prompts.get(name or "", "") if prompt is None else checked_text(prompt, "the prompt")
        )
        return self._tokenizer.encode_batch_fast(
            [prefix + checked_text(x, f"text {n}") for n, x in enumerate(_listed(texts, "texts"))]
        )


class Reranker(Encoder):
    KIND = "reranking pipeline"

    def score(self, pairs: Iterable[Sequence[str]]) -> Results:
        """For each query and passage, what `CrossEncoder.predict` gives."""
        return self.run(self.tokenize(pairs))

    def tokenize(self, pairs: Iterable[Sequence[str]]) -> list[Encoding]:
        checked = list[tuple[str, ...]]()
        for number, pair in enumerate(_listed(pairs, "pairs")):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise InputError(f"pair {number} must be a query and a passage")
            checked.append(tuple(checked_text(x, f"a text of pair {number}") for x in pair))
        cut = cache(self._beginning)
        short = iter(
            self._tokenizer.encode_batch_fast([x for x in checked if not self._is_long(x)])
        )
        return [self._joined(pair, cut) if self._is_long(pair) else next(short) for pair in checked]

    def _is_long(self, pair: Sequence[str]) -> bool:
        """The library would pair each piece that it cuts off one text with each of the other."""
        return len(pair[0]) > self.max_length // 2

    def _joined(
        self, pair: Sequence[str], cut: Callable[[str, int], tuple[Encoding, int]]
    ) -> Encoding:
        """Each is cut to more than can be used. The longer stays so, to get any odd token."""
        (query, first), (passage, second) = (cut(text, self.max_length) for text in pair)
        if first > second >= self.max_length:
            query, _ = cut(pair[0], self.max_length + 1)
        return self._tokenizer.post_process(query, passage)

    def _beginning(self, text: str, count: int) -> tuple[Encoding, int]:
        """The first tokens, and the number of all."""
        (encoding,) = self._whole.encode_batch_fast([text], add_special_tokens=False)
        length, side = len(encoding), (self._tokenizer.truncation or {})["direction"]
        for kept in count + 1, count:  # A cut holds on to what it removes, until the next one.
            encoding.truncate(kept, direction=side)
        return encoding, length

    @cached_property
    def _whole(self) -> Tokenizer:
        (tokenizer := tokenizer_of(self._saved)).no_truncation()
        return tokenizer


def _listed(items: Any, subject: str) -> list[Any]:
    if not isinstance(items, Iterable):
        raise InputError(f"{subject} must be a list, not {type(items).__name__}")
    return [*items]
