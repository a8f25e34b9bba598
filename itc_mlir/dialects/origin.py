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

    def __str__(self) -> str:
        source = f"{self.file}:{self.line}" if self.file else ""
        return f"{self.module} ({source})" if self.module and source else self.module or source

    def location(self) -> LocationAttr:
        if not self.file:
            return NameLoc(StringAttr(self.module), NoneAttr())
        source = FileLineColLoc(StringAttr(self.file), IntAttr(self.line), IntAttr(0))
        return NameLoc(StringAttr(self.module), source)


def origins(*ops: Operation) -> list[Origin]:
    """The distinct origins of `ops` and of the ops inside them, in order."""
    found = (origin for op in ops for inner in op.walk() for origin in origins_at(inner.location))
    return list(dict.fromkeys(found))


def merged_location(ops: Iterable[Operation]) -> LocationAttr:
    """The location of one op that replaces several. The first stays the main origin."""
    locations = [origin.location() for origin in origins(*ops)]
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
            yield Origin(location.desc.data, source.filename.data, source.line.data)
        case NameLoc():
            yield Origin(location.desc.data)
        case FileLineColLoc():
            yield Origin("", location.filename.data, location.line.data)
        case FusedLoc(locations=ArrayAttr() as parts):
            for part in parts:
                yield from origins_at(part)
