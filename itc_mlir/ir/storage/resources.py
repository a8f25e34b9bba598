"""Arrays inside the text, in MLIR's `{-# ... #-}` section. xDSL is too slow for their size."""

import re
from collections.abc import Mapping
from math import prod
from typing import TextIO

import numpy as np
from xdsl.ir import Attribute
from xdsl.printer import Printer
from xdsl.utils.lexer import Input, Span
from xdsl.utils.mlir_lexer import StringLiteral

from itc_mlir.dialects.types import Array, dtype_of, shape_of, storage_dtype
from itc_mlir.support.errors import FormatError

_BLOB_START = re.compile(r'("(?:\\.|[^"\\\n])*"|[\w$.]+)\s*:\s*"0x')
_ALIGNMENT = (64).to_bytes(4, "little")
"""Each blob starts with the alignment that it asks for."""
_BYTES_PER_WRITE = 1 << 22


def split_resources(text: str, name: str) -> tuple[str, dict[str, memoryview]]:
    """The text with its resource section blanked out, and the section's blobs by key."""
    start = text.rfind("\n{-#")
    if start < 0:
        return text, {}

    def error(position: int, reason: str) -> FormatError:
        place = Span(position, position, Input(text, name)).get_location()
        return FormatError(f"{place}: {reason}")

    blobs, position = dict[str, memoryview](), start
    while found := _BLOB_START.search(text, position):
        key, position = found[1], text.find('"', found.end()) + 1
        if not position:
            raise error(found.start(), f"the file ends inside resource {key}")
        if key.startswith('"'):
            key = StringLiteral(0, len(key), Input(key, name)).string_contents
        try:
            data = bytes.fromhex(text[found.end() : position - 1])
        except ValueError:
            raise error(found.start(), f"resource {key!r} is not hexadecimal") from None
        blobs[key] = memoryview(data)[len(_ALIGNMENT) :]
    if (end := text.find("#-}", position)) < 0:
        raise error(start + 1, "the resource section is not closed by #-}")
    return text[:start] + "\n" * text.count("\n", start, end) + text[end + 3 :], blobs


def blob_array(blob: memoryview, type_: Attribute) -> Array:
    shape, dtype = shape_of(type_), dtype_of(type_)
    if len(blob) != (size := prod(shape) * dtype.itemsize):
        raise FormatError(f"{type_} takes {size} bytes, but the resource has {len(blob)}")
    stored = np.require(np.frombuffer(blob, storage_dtype(dtype)), requirements="A")
    return stored.astype(dtype, copy=False).reshape(shape)


def write_resources(
    stream: TextIO, arrays: Mapping[str, Array], section: str = "external", owner: str = "itc"
) -> None:
    stream.write(f"\n{{-#\n  {section}_resources: {{\n    {owner}: {{")
    for index, (key, array) in enumerate(arrays.items()):
        stream.write(",\n      " if index else "\n      ")
        Printer(stream).print_identifier_or_string_literal(key)
        stream.write(f': "0x{_ALIGNMENT.hex()}')
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        for start in range(0, len(data), _BYTES_PER_WRITE):
            stream.write(data[start : start + _BYTES_PER_WRITE].hex())
        stream.write('"')
    stream.write("\n    }\n  }\n#-}\n")
