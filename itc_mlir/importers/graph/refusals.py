"""What a front end could not import, gathered into one error."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from itc_mlir.dialects.origin import Origin
from itc_mlir.support.errors import UnsupportedError


@dataclass(frozen=True)
class Refusal:
    op: str
    origin: Origin
    reason: str


def unsupported(refusals: Sequence[Refusal], *hints: str) -> UnsupportedError:
    """A table of the ops, their places and the reasons."""
    rows = [_row(refusal, count) for refusal, count in Counter(refusals).items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  " + "   ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True) if n).rstrip()
        for row in rows
    ]
    subject = "1 operation is" if len(refusals) == 1 else f"{len(refusals)} operations are"
    return UnsupportedError("\n".join([f"{subject} not supported", *lines, *hints]))


def _row(refusal: Refusal, count: int) -> tuple[str, ...]:
    origin = refusal.origin
    source = f"{Path(origin.file).name}:{origin.line}" if origin.file else ""
    op = refusal.op if count == 1 else f"{refusal.op} ({count} times)"
    return op, origin.module, source, refusal.reason


def refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise UnsupportedError(reason)
