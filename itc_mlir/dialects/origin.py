"""Where an op came from: its PyTorch module path and source line, kept in its MLIR location."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from xdsl.dialects.builtin import (
    ArrayAttr,
    FileLineColLoc,
    FusedLoc,
    IntAttr,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Attribute, Operation


@dataclass(frozen=True)
class Origin:
    module: str
    """The path of the PyTorch module, as in `named_modules()`; empty for the root."""
    file: str = ""
    line: int = 0
    column: int = 0
    """Set only for the place at which the parser found an op that names no source of its own.

    It is stored negated. No text can spell that, so the printer can leave these places out.
    """

    def __str__(self) -> str:
        source = f"{self.file}:{self.line}" if self.file else ""
        return f"{self.module} ({source})" if self.module and source else self.module or source

    def location(self) -> LocationAttr:
        if not self.file:
            return NameLoc(StringAttr(self.module), NoneAttr())
        source = FileLineColLoc(StringAttr(self.file), IntAttr(self.line), IntAttr(-self.column))
        return NameLoc(StringAttr(self.module), source)


def origins(*ops: Operation) -> list[Origin]:
    """The distinct origins of `ops` and of the ops inside them, in order."""
    found = (origin for op in ops for inner in op.walk() for origin in origins_at(inner.location))
    return list(dict.fromkeys(found))


def merged_location(ops: Iterable[Operation]) -> LocationAttr:
    """The location of one op that replaces several. The first stays the main origin."""
    return _joined([origin.location() for origin in origins(*ops)])


def printed_location(location: LocationAttr, with_places_in_text: bool) -> LocationAttr:
    found = [*origins_at(location)]
    if not any(origin.column for origin in found):
        return location
    parts = list[LocationAttr]()
    for origin in found:
        name = StringAttr(origin.module)
        if not origin.column:
            parts.append(origin.location())
        elif with_places_in_text:
            place = FileLineColLoc(
                StringAttr(origin.file), IntAttr(origin.line), IntAttr(origin.column)
            )
            parts.append(NameLoc(name, place) if origin.module else place)
        elif origin.module:
            parts.append(NameLoc(name, NoneAttr()))
    return _joined([*dict.fromkeys(parts)])


def _joined(locations: list[LocationAttr]) -> LocationAttr:
    if len(locations) > 1:
        return FusedLoc(ArrayAttr(locations), NoneAttr())
    return locations[0] if locations else UnknownLoc()


def describe(op: Operation) -> str:
    """The op's name and main origin, for messages."""
    place = next((str(origin) for origin in origins(op) if str(origin)), "")
    return f"{op.name} at {place}" if place else op.name


def origins_at(location: Attribute) -> Iterator[Origin]:
    match location:
        case NameLoc(location=FileLineColLoc() as source):
            column = max(0, -source.column.data)
            yield Origin(location.desc.data, source.filename.data, source.line.data, column)
        case NameLoc():
            yield Origin(location.desc.data)
        case FileLineColLoc():
            yield Origin("", location.filename.data, location.line.data)
        case FusedLoc(locations=ArrayAttr() as parts):
            for part in parts:
                yield from origins_at(part)
