"""Tells whether any of the Python objects that a walk has read is no longer as it was."""

import gc
import os
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import chain
from operator import is_
from types import MappingProxyType
from typing import Any, NamedTuple

from itc_mlir.pytorch.guard.words import Words, words_of_objects

_VALUES = frozenset({int, float, complex, str, bytes})
_ABSENT = object()


class _Watch(NamedTuple):
    subject: Any
    """None for a library's own settings."""
    read: Callable[[], list[Any]]
    seen: list[Any]

    def holds(self) -> bool:
        now, seen = self.read(), self.seen
        return len(now) == len(seen) and (all(map(is_, now, seen)) or all(map(_same, now, seen)))


class Tripwire:
    def __init__(self) -> None:
        self._each_time, self._quiet = list[_Watch](), list[_Watch]()
        self._dicts, self._objects = dict[int, Any](), list[Any]()
        """What the quiet watches read. They need a look only if a word of one of these moves."""
        self._known = set[Any]()
        self._words: Words | None = None
        self._sequences, self._lengths, self._members = list[Any](), list[int](), list[Any]()
        self._in_order = list[_Watch]()

    def on_mapping(
        self, mapping: Mapping[Any, Any], subject: Any, but: Collection[Any] = ()
    ) -> None:
        """The values under the keys `but` may change."""
        if type(mapping) is MappingProxyType:  # A class's is made anew at each look.
            (mapping,) = gc.get_referents(mapping)
        if self._is_new(id(mapping)):
            self._add(subject, partial(_entries, mapping, but), None if but else mapping)
            if mapping and isinstance(mapping, OrderedDict):  # It keeps its order elsewhere.
                self._on_order(mapping, subject)

    def on_keys(
        self, mapping: Mapping[Any, Any], keys: Iterable[Any], subject: Any, is_busy: bool
    ) -> None:
        """A busy mapping, such as a script's globals, has other keys that change all the time."""
        if new := [key for key in keys if self._is_new((id(mapping), key))]:
            read = lambda: [mapping.get(key, _ABSENT) for key in new]  # noqa: E731
            self._add(subject, read, None if is_busy else mapping)

    def on_class_of(self, value: Any) -> None:
        self._quiet.append(_Watch(vars(value), lambda: [type(value)], [type(value)]))
        self._objects.append(value)

    def on_environment(self, names: Collection[str]) -> None:
        self._add(None, lambda: [*map(os.environ.get, names)], getattr(os.environ, "_data", None))

    def on_sequence(self, sequence: Collection[Any], but: Collection[int] = ()) -> None:
        if not self._is_new(id(sequence)):
            return
        if but:
            self.on(sequence, lambda: [n in but or x for n, x in enumerate(sequence)])
        else:
            self._on_order(sequence, sequence)

    def on(self, subject: Any, read: Callable[[], list[Any]]) -> None:
        self._add(subject, read, None)

    def is_intact(self) -> bool:
        if not (self._words and self._words.are_unchanged()):
            words = words_of_objects(self._dicts.values(), self._objects)
            if not all(map(_Watch.holds, self._quiet)):
                return False
            self._words = words
        sequences = self._sequences
        return (
            [*map(len, sequences)] == self._lengths
            and all(map(is_, chain.from_iterable(sequences), self._members))
            and all(map(_Watch.holds, self._each_time))
        )

    def tripped(self) -> list[Any]:
        """The objects that have changed, apart from libraries' own settings."""
        watches = (*self._each_time, *self._quiet, *self._in_order)
        return [one.subject for one in watches if one.subject is not None and not one.holds()]

    def _is_new(self, name: Any) -> bool:
        is_new = name not in self._known
        self._known.add(name)
        return is_new

    def _add(self, subject: Any, read: Callable[[], list[Any]], mapping: Any) -> None:
        is_quiet = isinstance(mapping, dict)
        (self._quiet if is_quiet else self._each_time).append(_Watch(subject, read, read()))
        if is_quiet:
            self._dicts[id(mapping)] = mapping

    def _on_order(self, sequence: Collection[Any], subject: Any) -> None:
        self._in_order.append(watch := _Watch(subject, partial(list, sequence), list(sequence)))
        self._sequences.append(sequence)
        self._lengths.append(len(watch.seen))
        self._members += watch.seen


def _entries(mapping: Mapping[Any, Any], but: Collection[Any]) -> list[Any]:
    if but:
        return [*mapping, *[value for key, value in [*mapping.items()] if key not in but]]
    return [*mapping, *mapping.values()]


def _same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) in _VALUES and repr(new) == repr(old))
