"""Reads AIMET's encodings: versions 0.4 to 2.1, and the form that is keyed by layer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from itc_mlir.exporters.encodings import entries
from itc_mlir.exporters.encodings.json_file import read_object
from itc_mlir.support.errors import FormatError, UnsupportedError
from itc_mlir.support.files import PathLike
from itc_mlir.transforms.handover.encoding import Encoding, Encodings, Port

_SECTIONS = ("activation_encodings", "param_encodings", "encodings")
_FIELDS = (
    *("input", "output", "scale", "offset", "y_scale", "y_zero_point", "x", "x_scale"),
    *("per_block_int_scale", "per_channel_float_scale", *_SECTIONS, *map(str, range(10))),
)

_Entry = tuple[str | Port, Any, int]
"""A tensor, what the file says of it, and the major version that this is written in."""


def read_encodings(path: PathLike) -> Encodings:
    """Read a file, detecting its format by structure.

    AIMET labels the layer-keyed format "1.0.0" too, so the version is not enough.
    """
    document, found = read_object(path, _FIELDS), Encodings()
    version = str(document.get("version", "0.4.0"))
    if version.partition(".")[0] not in ("0", "1", "2"):
        raise UnsupportedError(f"{path} has version {version}; ITC reads 0.4.0 to 2.1.0")
    if not document.keys() & _SECTIONS:
        raise FormatError(f"{path} is not an encodings file: it has none of {', '.join(_SECTIONS)}")
    seen = dict[str | Port, Any]()
    for section in _SECTIONS:
        for key, entry, major in _entries(document.get(section, {}), section, path):
            place = f"{path}: entry {str(key)!r}"
            if (first := seen.setdefault(key, entry)) is not entry and first != entry:
                raise FormatError(f"{place} is given twice, with different values")
            if (encoding := _encoding(entry, major, place, found.problems)) is None:
                continue
            if section == "param_encodings":
                found.parameters[str(key)] = _signed_if_centred(encoding)
            else:
                found.activations[key] = encoding
    return found


def _entries(content: Any, section: str, path: PathLike) -> Iterator[_Entry]:
    if isinstance(content, list):
        for number, entry in enumerate(content, 1):
            if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
                raise FormatError(f"{path}: entry {number} of {section} has no name")
            yield entry["name"], entry, 2 if section == "encodings" else 1
    elif isinstance(content, dict):
        for name, entry in content.items():
            if isinstance(entry, dict) and section == "activation_encodings":
                yield from _ports(name, entry, path)
            else:
                yield name, entry, 0
    else:
        raise FormatError(f"{path}: {section} must be a list or an object")


def _ports(module: str, sides: dict[str, Any], path: PathLike) -> Iterator[_Entry]:
    for side, operands in sides.items():
        is_indexed = isinstance(operands, dict) and all(map(_is_index, operands))
        if side not in ("input", "output") or not is_indexed:
            raise FormatError(
                f"{path}: entry {module!r} must be a list, or map 'input' and 'output' to "
                f"numbered operands, but it has {side!r}: {operands!r:.40}"
            )
        for index, entry in operands.items():
            yield Port(module, side, int(index)), entry if isinstance(entry, list) else [entry], 0


def _is_index(key: str) -> bool:
    return key.isdecimal() and len(key) < 10


def _encoding(entry: Any, major: int, place: str, problems: list[str]) -> Encoding | None:
    try:
        if major:
            return entries.from_version_1(entry) if major == 1 else entries.from_version_2(entry)
        complaints = list[str]()
        encoding = entries.from_version_0(entry, complaints.append)
    except (FormatError, UnsupportedError) as error:
        raise type(error)(f"{place}: {error}") from None
    if complaints:
        more = f" (and {len(complaints) - 1} more like it)" if complaints[1:] else ""
        problems.append(f"{place}: {complaints[0]}{more}")
    return encoding


def _signed_if_centred(encoding: Encoding) -> Encoding:
    """The older versions describe every grid as unsigned, even that of an `int8` weight."""
    centred = bool((encoding.zero_point == 2 ** (encoding.bits - 1)).all())
    return replace(encoding, signed=encoding.symmetric and centred)
