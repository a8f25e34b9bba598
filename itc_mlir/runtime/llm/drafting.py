"""Guesses the next tokens from where the same ones came before, as when an answer quotes."""

from itc_mlir.runtime.llm.cache import Ids

_LEAST_MATCH = 3
_MOST_GUESSES = 7


def draft(ids: Ids, most: int | None = None) -> Ids:
    """The longer the match, the likelier it goes on, and the more tokens are worth a try."""
    text, size, end, count = ids.tobytes(), ids.itemsize, 0, 0
    most = _MOST_GUESSES if most is None else most
    for match in range(_LEAST_MATCH, min(_LEAST_MATCH + most, len(ids))):
        found = text.find(text[-match * size :], 0, len(text) - size)
        if found < 0 or found % size:
            break
        end, count = found // size + match, count + 1
    return ids[end : end + count]
