"""The compiled forms of one model, by what its guard saw and by the kind of call."""

import itertools
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

_Form = TypeVar("_Form")
_Found = TypeVar("_Found")

MOST_FORMS = 16
_MOST_SETS_OF_WEIGHTS = 3
"""Each is held packed, so a model that is being trained must not leave a copy for every epoch."""
_USES_PER_FORM = 64


class Key(NamedTuple):
    weights: str
    """Their digest."""
    rest: Hashable


@dataclass(eq=False)
class _Row(Generic[_Form]):
    key: Key
    form: _Form
    last_use: int = field(default_factory=time.monotonic_ns)

    def note_use(self) -> None:
        self.last_use = time.monotonic_ns()


class Table(Generic[_Form]):
    """It keeps the forms that were used last. Any thread may read it, but adding needs a lock.

    The forms under one key differ in the shapes that they serve.
    """

    def __init__(self, most_forms: int | None = None) -> None:
        self._most_forms = most_forms or MOST_FORMS
        self._rows = dict[Key, list[_Row[_Form]]]()
        self._debt = 0
        """In uses. Each form that is added must be paid for by so many."""
        self._turned_away: Key | None = None
        self._repeats, self._patience = 0, 1

    def under(self, key: Key) -> list[_Form]:
        return [row.form for row in self._rows.get(key, ())]

    def forms(self) -> list[_Form]:
        return [row.form for rows in self._rows.values() for row in rows]

    def find(self, key: Key, fit: Callable[[_Form], _Found | None]) -> _Found | None:
        """What `fit` makes of the first form that it takes."""
        for row in self._rows.get(key, ()):
            if (found := fit(row.form)) is not None:
                row.note_use()
                self._debt -= self._debt > 0
                return found
        return None

    def use_of(self, form: _Form) -> Callable[[], None]:
        """What notes a use of the form, for a caller that has a quicker way to it than `find`."""
        rows = itertools.chain(*self._rows.values())
        return next((row.note_use for row in rows if row.form is form), lambda: None)

    def is_worth_adding(self, key: Key) -> bool:
        """Once forms are made faster than they are used, a key has to come ever more often."""
        self._repeats = self._repeats + 1 if key == self._turned_away else 0
        self._turned_away = key
        if self._debt <= _most_debt() - _USES_PER_FORM // 2:
            self._patience = 1
            return True
        if is_due := self._repeats >= self._patience:
            self._patience *= 2
        return is_due

    def add(self, key: Key, form: _Form) -> None:
        rows = [*itertools.chain(*self._rows.values()), _Row(key, form)]
        latest = sorted(rows, key=lambda row: -row.last_use)[: self._most_forms]
        weights = [*dict.fromkeys(row.key.weights for row in latest)][:_MOST_SETS_OF_WEIGHTS]
        kept = dict[Key, list[_Row[_Form]]]()
        for row in rows:
            if row in latest and row.key.weights in weights:
                kept.setdefault(row.key, []).append(row)
        self._rows, self._debt = kept, min(self._debt + _USES_PER_FORM, _most_debt())


def _most_debt() -> int:
    return MOST_FORMS * _USES_PER_FORM
