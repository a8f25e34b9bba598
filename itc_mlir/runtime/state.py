"""Runs a stateful model as a pure function whose extra results feed its next call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import combinations
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from itc_mlir.runtime.artifact import Artifact
from itc_mlir.runtime.model import LoadedModel
from itc_mlir.runtime.signature import by_name
from itc_mlir.support.arrays import as_array
from itc_mlir.support.errors import InputError
from itc_mlir.support.forking import new_lock

KEYWORD = "itc_state"
"""The pure model's last argument. Its result is `(result, written inputs, next state)`."""

Place = tuple[str | int, ...]
"""An argument's name, and the keys that lead to a tensor in it."""

Arrays = list[NDArray[Any]]


class _Saved(msgspec.Struct):
    signatures: Any
    parameters: list[str]
    written: list[Place]
    initial: list[bytes]
    current: list[bytes]


@dataclass(eq=False)
class State:
    """A model's state. Arrays are replaced and never mutated, so copies may share them."""

    parameters: Sequence[str]
    """The names of the arguments that can be given by position."""
    written: Sequence[Place]
    initial: Arrays
    current: Arrays
    _turn: Any = field(default_factory=new_lock, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self.parameters, self.written, self.initial, self.current)

    def reset(self) -> None:
        with self._turn:
            self.current = self.initial

    def advance(self, pure: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run one call under a lock, and update the state unless the call raises."""
        targets = writable_at(self.written, self.parameters, args, kwargs)
        with self._turn:
            result, written, state = pure(*args, **kwargs, **{KEYWORD: self.current})
            self.current = list(map(as_array, state))
        overwrite(targets, written)
        return result

    def added_to(self, artifact: Artifact) -> Artifact:
        initial, current = ([x.tobytes() for x in one] for one in (self.initial, self.current))
        saved = _Saved(artifact.metadata, [*self.parameters], [*self.written], initial, current)
        return Artifact("model with state", artifact.executables, saved)


class LoadedModelWithState(LoadedModel):
    """A loaded model that resumes from the state that it was saved with."""

    def __init__(self, artifact: Artifact) -> None:
        saved = msgspec.convert(artifact.metadata, _Saved)
        super().__init__(replace(artifact, metadata=saved.signatures))
        count = len(self.inputs) - len(saved.initial)
        initial, current = (
            [
                np.frombuffer(data, spec.dtype).reshape(spec.shape)
                for data, spec in zip(one, self.inputs[count:], strict=True)
            ]
            for one in (saved.initial, saved.current)
        )
        self._state = State(saved.parameters, saved.written, initial, current)
        self.inputs, self.input_names = self.inputs[:count], self.input_names[:count]
        self.outputs = self.outputs[: len(self.outputs) - len(initial) - len(saved.written)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._state.advance(super().__call__, args, kwargs)

    def with_state(self, inputs: Sequence[Any]) -> list[Any]:
        return [*inputs, *self._state.current]

    def reset(self) -> None:
        """Go back to the state that the model was compiled with."""
        self._state.reset()


def tensors_at(
    places: Sequence[Place], parameters: Sequence[str], args: Any, kwargs: Any
) -> list[Any]:
    def member(value: Any, key: Any) -> Any:
        return value[key] if isinstance(value, Mapping | Sequence) else getattr(value, key)

    try:
        return [reduce(member, at, by_name(parameters, args, kwargs)) for at in places]
    except (AttributeError, LookupError, TypeError) as error:
        raise InputError(f"the call lacks an input that the model writes to: {error}") from error


def writable_at(
    places: Sequence[Place], parameters: Sequence[str], args: Any, kwargs: Any
) -> list[Any]:
    if targets := tensors_at(places, parameters, args, kwargs):
        _require_writable(targets, [*args, *kwargs.values()])
    return targets


def overwrite(targets: Sequence[Any], values: Sequence[Any]) -> None:
    for target, value in zip(targets, values, strict=True):
        (target if isinstance(target, np.ndarray) else target.detach())[...] = value


def _require_writable(targets: Sequence[Any], arguments: Sequence[Any]) -> None:
    if not all(hasattr(x, "shape") and as_array(x).flags.writeable for x in targets):
        raise InputError("an input that the model writes to must be a tensor that can be written")
    others = [x for x in arguments if hasattr(x, "shape")]
    for target in targets:
        others = [
            x for n, x in enumerate(others) if x is not target or any(y is x for y in others[:n])
        ]
    pairs = [*combinations(targets, 2), *((x, y) for x in targets for y in others)]
    if any(np.shares_memory(as_array(x), as_array(y)) for x, y in pairs):
        raise InputError("an input that the model writes to must not share memory with another")
