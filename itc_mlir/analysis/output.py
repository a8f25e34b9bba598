"""Tables and JSON, as every analysis writes them."""

import io
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from itc_mlir.support.files import PathLike, replacing

_ENDLESS_LINE = 10_000


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[str]) -> str:
    """The columns with a heading in `left` are of text, and the others of numbers."""
    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        grid.add_column(heading, justify="left" if heading in left else "right")
    for row in rows:
        grid.add_row(*map(Text, row))
    stream = io.StringIO()
    Console(file=stream, width=_ENDLESS_LINE, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())


def cell(number: float | None, spec: str) -> str:
    return "-" if number is None else format(number, spec)


def write_text(text: str, path: PathLike) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(fields: dict[str, Any], path: PathLike) -> None:
    """JSON has no infinity or NaN, so they become the strings that `float` reads."""
    write_text(json.dumps(_finite(fields), indent=1) + "\n", path)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
