"""Generates text from a language model's two programs, with NumPy alone.

Both take token ids, a position and the caches, which they update in place. The `prompt` program
takes a chunk of ids and only fills the caches. The `token` program takes one id, and gives logits.
"""

import math
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itc_mlir.errors import ExecutionError, InputError
from itc_mlir.files import PathLike
from itc_mlir.forking import at_fork
from itc_mlir.runtime.artifact import Artifact, write_artifact
from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.memory import aligned, allocate

Ids = NDArray[np.int64]
Logits = NDArray[np.float32]
Chooser = Callable[[Logits], Any]
"""Picks the next token."""

_MOST_SINGLE_TOKENS = 3
"""So few tokens of a prompt run sooner one by one than in a padded chunk."""


class _Cache:
    """The keys and values of the tokens that ran last."""

    def __init__(self, prompt: Executable, token: Executable) -> None:
        self._prompt, self._token = prompt, token
        specs = token.inputs[2:]
        self.capacity: int = specs[0].shape[2]
        self._chunk: int = prompt.inputs[0].shape[1]
        self._ids = np.zeros(self.capacity, np.int64)
        self._positions = np.arange(self.capacity, dtype=np.int64)
        self._filled = 0
        sizes = [aligned(math.prod(spec.shape) * spec.dtype.itemsize) for spec in specs]
        self._memory = allocate(sum(sizes))
        self._memory.fill(0)  # Takes all its pages now, so that generating never needs more.
        self._addresses = (np.cumsum([0, *sizes[:-1]]) + self._memory.ctypes.data).tolist()
        self._inputs = self._ids.ctypes.data, self._positions.ctypes.data
        self._lock = threading.Lock()
        _LIVE.add(self)

    def recover(self) -> None:
        """After a fork, a call that was under way never ends."""
        if self._lock.locked():
            self._lock, self._filled = threading.Lock(), 0

    def predict(self, ids: Ids, logits: int) -> None:
        """Write the next token's logits to that address. Ids that are cached do not run again."""
        last = len(ids) - 1
        with self._lock:
            held = min(self._filled, last)
            if ids[:held].tobytes() != self._ids[:held].tobytes():
                held = int((ids[:held] != self._ids[:held]).argmax())
            self._filled, self._ids[held : last + 1] = held, ids[held:]
            while last - self._filled > _MOST_SINGLE_TOKENS:
                # At the cache's end the chunk moves back, since its padding is written too.
                start = min(self._filled, self.capacity - self._chunk)
                self._run(self._prompt, start)
                self._filled = min(start + self._chunk, last)
            while self._filled <= last:
                self._run(self._token, self._filled, logits)
                self._filled += 1

    def _run(self, program: Executable, position: int, *outputs: int) -> None:
        ids, positions = self._inputs
        offset = position * self._ids.itemsize
        program.run([ids + offset, positions + offset, *self._addresses, *outputs])


_LIVE = weakref.WeakSet[_Cache]()
at_fork(after_in_child=lambda: [cache.recover() for cache in _LIVE])


class LanguageModel:
    """A compiled causal language model. Its KV cache is reused for a prompt's shared prefix."""

    def __init__(self, prompt: Executable, token: Executable, stop_tokens: Sequence[int]) -> None:
        self._programs = {"prompt": prompt, "token": token}
        self._cache = _Cache(prompt, token)
        self._stop_tokens = tuple(stop_tokens)
        self._vocabulary = token.outputs[0].shape[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with an empty cache of its own."""
        return type(self), (*self._programs.values(), self._stop_tokens)

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._cache.capacity

    def generate(
        self, input_ids: Any, max_new_tokens: int = 64, *, stop_tokens: Any = None
    ) -> NDArray[np.int64]:
        """The prompt and its greedy continuation, which ends with the first stop token."""
        new = list(self.stream(input_ids, max_new_tokens, stop_tokens=stop_tokens))
        return self._joined(input_ids, new)

    def stream(
        self, input_ids: Any, max_new_tokens: int = 64, *, stop_tokens: Any = None
    ) -> Iterator[int]:
        """Like `generate`, but gives each new id as soon as it is known."""
        return self._start(input_ids, max_new_tokens, stop_tokens, np.ndarray.argmax)

    def logits(self, input_ids: Any) -> Logits:
        """The logits of the token after `input_ids`."""
        logits = np.empty(self._vocabulary, np.float32)
        self._cache.predict(self._checked_prompt(input_ids), logits.ctypes.data)
        return logits

    def perplexity(self, input_ids: Any, row_length: int = 256) -> float:
        """Cut the ids into rows, and predict each id from those before it in its row."""
        ids = self._checked_ids(input_ids, "the text")
        if not isinstance(row_length, Integral) or not 2 <= row_length <= self.max_length:
            raise InputError(f"a row must have 2 to {self.max_length} tokens, not {row_length!r}")
        if len(ids) < 2:
            raise InputError(f"perplexity needs at least 2 tokens, but the text has {len(ids)}")
        logits, losses = np.empty(self._vocabulary, np.float32), list[float]()
        for row in np.split(ids, range(row_length, len(ids), row_length)):
            for known in range(1, len(row)):
                self._cache.predict(row[:known], logits.ctypes.data)
                logits -= logits.max()
                losses.append(np.log(np.exp(logits).sum()) - logits[row[known]])
        return float(np.exp(np.mean(losses, dtype=np.float64)))

    def save(self, path: PathLike) -> None:
        """Write the model, without what its cache holds, for `itc_mlir.runtime.load`."""
        metadata = {"stop_tokens": self._stop_tokens}
        write_artifact(path, Artifact("language model", self._programs, metadata))

    def _start(
        self, input_ids: Any, count: int, stop_tokens: Any, choose: Chooser
    ) -> Iterator[int]:
        """Checks its arguments now, which a generator would put off until it is first read."""
        prompt = self._checked_prompt(input_ids)
        if not isinstance(count, Integral) or count < 0:
            raise InputError(f"max_new_tokens must be a whole number, 0 or more, not {count!r}")
        stops = self._stop_tokens
        if stop_tokens is not None:
            stops = self._checked_ids(stop_tokens, "stop_tokens").tolist()
        return self._continue(prompt, count, frozenset(stops), choose)

    def _continue(
        self, prompt: Ids, count: int, stops: Collection[int], choose: Chooser
    ) -> Iterator[int]:
        ids, logits = np.resize(prompt, self.max_length), np.empty(self._vocabulary, np.float32)
        address = logits.ctypes.data
        for length in range(len(prompt), len(prompt) + count):
            if length == self.max_length:
                message = f"generation ended because the cache is full (max_length is {length})"
                warnings.warn(message, stacklevel=2)
                return
            self._cache.predict(ids[:length], address)
            token = ids[length] = int(choose(logits))
            if math.isnan(logits.item(token)):
                raise ExecutionError(f"the model gives NaN after {length} tokens")
            yield token
            if token in stops:
                return

    def _joined(self, input_ids: Any, new: Sequence[int]) -> Ids:
        """With the prompt's own rank."""
        prompt = np.asarray(input_ids, np.int64)
        return np.append(prompt, np.array(new, np.int64)).reshape(*prompt.shape[:-1], -1)

    def _checked_prompt(self, input_ids: Any) -> Ids:
        ids = self._checked_ids(input_ids, "the prompt")
        if not len(ids):
            raise InputError("the prompt is empty: it needs at least one token")
        if len(ids) > self.max_length:
            raise InputError(
                f"the prompt has {len(ids)} tokens, but max_length is {self.max_length}\n"
                "hint: shorten it, or compile with a larger max_length"
            )
        return ids

    def _checked_ids(self, given: Any, subject: str) -> Ids:
        return token_ids(given, subject, self._vocabulary)


def load_language_model(artifact: Artifact) -> LanguageModel:
    prompt, token = artifact.executables["prompt"], artifact.executables["token"]
    # The programs get bare addresses, so they must take just the memory that they will be given.
    match [spec.shape for spec in (*prompt.inputs[:3], *token.inputs[:1], *token.outputs)]:
        case [(1, chunk), (), (1, _, length, _), (1, 1), (1, 1, _)] if (
            chunk <= length and prompt.inputs[1:] == token.inputs[1:] and not prompt.outputs
        ):
            return LanguageModel(prompt, token, [*map(int, artifact.metadata["stop_tokens"])])
    raise ValueError("its programs are not those of a language model")


def token_ids(given: Any, subject: str, vocabulary: int) -> Ids:
    """One sequence of ids, from a list, an array or a tensor of shape `[n]` or `[1, n]`."""
    try:
        ids = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{subject} must be token ids: {error}") from error
    if ids.size and ids.dtype.kind not in "iu":
        kind = ids.dtype if hasattr(given, "dtype") else type(given).__name__
        raise InputError(f"{subject} must be integer token ids, not {kind}")
    if ids.ndim > 1 and ids.shape[:-1] != (1,):
        raise InputError(f"{subject} must be one sequence, not a batch of shape {[*ids.shape]}")
    ids = ids.reshape(-1)
    if len(outside := np.flatnonzero((ids < 0) | (ids >= vocabulary))):
        raise InputError(
            f"{subject} has the id {ids[outside[0]]} at position {outside[0]}, "
            f"which is outside the vocabulary of {vocabulary} tokens"
        )
    return ids.astype(np.int64)
