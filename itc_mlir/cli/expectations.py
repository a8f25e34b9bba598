"""The `// expected-error {{text}}` comments that `itc-opt --verify-diagnostics` checks."""

import re
from collections.abc import Iterator

from itc_mlir.errors import ItcError, MismatchError
from itc_mlir.storage.reading import SourceError

_EXPECTATION = re.compile(r"//.*?expected-error\s*(?:@([+-]\d+|above|below))?\s*\{\{(.*)\}\}")
_OFFSETS = {None: 0, "above": -1, "below": 1}


def check_expectations(text: str, name: str, error: ItcError | None) -> None:
    """Raise unless `text` expects exactly the error that it gave."""
    expected = list(_expectations(text))
    if error is not None:
        # A pass's error has no line, so any line may expect it.
        line = error.line if isinstance(error, SourceError) else None
        reason = error.reason if isinstance(error, SourceError) else str(error)
        met = [item for item in expected if line in (None, item[0]) and item[1] in reason]
        if not met:
            raise error
        expected.remove(met[0])
    for line, message in expected:
        raise MismatchError(f"{name}:{line}: expected error {message!r} was not produced")


def _expectations(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if "expected-error" in line and (found := _EXPECTATION.search(line)):
            yield number + (_OFFSETS[found[1]] if found[1] in _OFFSETS else int(found[1])), found[2]
