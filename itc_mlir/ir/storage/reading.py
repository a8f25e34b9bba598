"""From text and weights to a verified module."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import (
    DenseResourceAttr,
    IntegerAttr,
    ModuleOp,
    NameLoc,
    StringAttr,
    UnknownLoc,
    UnregisteredOp,
)
from xdsl.ir import Attribute, Operation
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import ParseError, VerifyException
from xdsl.utils.lexer import Span

from itc_mlir.dialects.itc import ParameterOp, Weight, WeightAttr, parameter_of_type
from itc_mlir.dialects.module import choose_entry
from itc_mlir.dialects.origin import Origin, origins_at
from itc_mlir.dialects.types import Array, dtype_of, shape_of, storage_dtype
from itc_mlir.ir.storage import header
from itc_mlir.ir.storage.bounds import BoundedParser
from itc_mlir.ir.storage.context import DIALECTS, new_context
from itc_mlir.ir.storage.foreign import inline_globals, lowering_hint
from itc_mlir.ir.storage.resources import blob_array, split_resources
from itc_mlir.ir.storage.verification import InvalidOpError, verify
from itc_mlir.ir.storage.weights import WeightsFile, read_weights, weights_beside
from itc_mlir.support.errors import FormatError, InputError
from itc_mlir.support.files import PathLike
from itc_mlir.support.limits import MOST_TEXT_BYTES

_WIDEST_EXCERPT = 200


class SourceError(FormatError):
    """A fault at a place in a text."""

    def __init__(self, span: Span[Any], reason: str) -> None:
        place, source = span.get_location(), span.input
        self.place, self.line, self.reason = str(place), place.line, reason
        line = source.content[source.get_start_of_line(span.start) :][:_WIDEST_EXCERPT]
        line = str(line).partition("\n")[0]
        is_legible = line.strip() and line.isprintable() and place.col <= _WIDEST_EXCERPT
        self.excerpt = f"\n{line}\n{'^':>{place.col}}" if is_legible else ""
        super().__init__(f"{place}: {reason}{self.excerpt}")


@dataclass(frozen=True)
class Loaded:
    module: ModuleOp
    weights_file: WeightsFile | None


def load(path: PathLike, *, entry: str | None = None) -> ModuleOp:
    """Read a module that `save`, `itc-opt`, `export` or another tool wrote, with its weights.

    `entry` names the function to run, where there are several. It becomes `@main`.
    """
    return parse(read_text(path), path, entry=entry)


def parse(text: str, path: PathLike = "<string>", *, entry: str | None = None) -> ModuleOp:
    """As `load`, for text that is taken to stand in the file `path`."""
    if not isinstance(text, str):
        raise InputError(f"parse takes MLIR text, not {type(text).__name__}; load reads a file")
    module = read_module(text.removeprefix("\N{BYTE ORDER MARK}"), path).module
    if entry is not None:
        choose_entry(module, entry)
    return module


def read_text(path: PathLike) -> str:
    try:
        if Path(path).is_char_device() and not os.path.samefile(path, os.devnull):
            raise FormatError(f"cannot read {path}: it is a device")
        if os.path.getsize(path) > MOST_TEXT_BYTES:
            raise FormatError(f"{path} is past the limit of {MOST_TEXT_BYTES:,} bytes")
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise FormatError(f"cannot read {path} as MLIR text: {error}") from error


def read_module(text: str, path: PathLike, allow_unregistered: bool = False) -> Loaded:
    try:
        text, blobs = split_resources(text, str(path))
        parser = _ModuleParser(text, str(path), allow_unregistered)
        module = parser.parse_module()
    except ParseError as error:
        raise SourceError(error.span, error.msg + lowering_hint(error.msg)) from None
    is_ours = header.VERSION in module.attributes
    try:
        _check_version(module)
        _inherit_locations(module)
        inline_globals(module)
        weights_file = _attach_weights(module, blobs, Path(path))
        verify(module)
    except InvalidOpError as error:
        raise SourceError(parser.span_of(error.op), str(error)) from None
    if not is_ours:
        parser.locate_in_text(module)
    return Loaded(module, weights_file)


class _ModuleParser(BoundedParser):
    """Remembers where each op starts, and gives every failure a place."""

    def __init__(self, text: str, name: str, allow_unregistered: bool) -> None:
        super().__init__(new_context(allow_unregistered), text, name)
        self._starts: dict[Operation, Span] = {}
        self._op_start: Span | None = None

    def span_of(self, op: Operation | None) -> Span:
        while op is not None and op not in self._starts:
            op = op.parent_op()
        return Span(0, 0, self.lexer.input) if op is None else self._starts[op]

    def locate_in_text(self, module: ModuleOp) -> None:
        """Give each op that names no source file its place in the text, for errors and remarks."""
        text, name = str(self.lexer.input.content), Path(self.lexer.input.name).name
        line, start = 1, 0
        for op, span in sorted(self._starts.items(), key=lambda item: item[1].start):
            line, start = line + text.count("\n", start, span.start), span.start
            is_plain = isinstance(op.location, UnknownLoc | NameLoc)
            origin = next(origins_at(op.location), Origin(""))
            if is_plain and not origin.file and op is not module:
                column = start - text.rfind("\n", 0, start)
                op.location = Origin(origin.module, name, line, column).location()

    def _get_op_by_name(self, name: str) -> type[Operation]:
        kind = super()._get_op_by_name(name)
        if issubclass(kind, UnregisteredOp) and name.partition(".")[0] in DIALECTS:
            self.raise_error(f"Operation {name} is not registered")
        return kind

    def parse_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        try:
            return super().parse_module(allow_implicit_module)
        except ParseError as error:
            if not error.msg.startswith("values used but not defined"):
                raise
            # xDSL reports this at the end of the file.
            name, values = next(iter(self.forward_ssa_references.items()))
            uses = (use.operation for value in values.values() for use in value.uses)
            first = min(map(self.span_of, uses), key=lambda span: span.start, default=error.span)
            raise ParseError(first, f"value %{name} is not defined") from None
        except Exception as error:
            # xDSL builds attributes and ops while it parses, and their constructors raise anything.
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise ParseError(self._op_start or self._current_token.span, reason) from error

    def parse_operation(self) -> Operation:
        outer, self._op_start = self._op_start, self._current_token.span
        start, op = self._op_start, super().parse_operation()
        self._starts[op], self._op_start = start, outer
        return op


def _check_version(module: ModuleOp) -> None:
    version = module.attributes.pop(header.VERSION, None)
    number = version.value.data if isinstance(version, IntegerAttr) else version
    if number not in (None, header.FORMAT_VERSION):
        reason = f"the format's version is {number}, and this ITC reads {header.FORMAT_VERSION}"
        raise InvalidOpError(module, reason)


def _inherit_locations(module: ModuleOp) -> None:
    for op in module.walk():
        if isinstance(op.location, UnknownLoc) and (parent := op.parent_op()):
            op.location = parent.location


def _attach_weights(
    module: ModuleOp, blobs: dict[str, memoryview], path: Path
) -> WeightsFile | None:
    name, digest = (
        _pop_string(module, key) for key in (header.WEIGHTS_FILE, header.WEIGHTS_DIGEST)
    )
    file: WeightsFile | None = None
    places = _places_for_weights(path, name)
    # A test of a pass needs no weights. Whatever needs their values reports that they are missing.
    has_file = name or digest or any(map(os.path.lexists, places))
    for op in list(module.walk()):
        try:
            if not isinstance(op, ParameterOp):
                _resource_to_parameter(op, blobs)
                continue
            op.verify()
            key, type_ = op.weight.data.name, op.result.type
            if key in blobs:
                array = blob_array(blobs[key], type_)
            elif not has_file:
                continue
            else:
                file = file or read_weights(places, digest)
                array = _stored_array(file, key, type_)
        except (FormatError, VerifyException) as error:
            raise InvalidOpError(op, str(error)) from None
        array.flags.writeable = False
        op.properties["weight"] = WeightAttr(Weight(key, array))
    return file


def _pop_string(module: ModuleOp, key: str) -> str | None:
    value = module.attributes.pop(key, None)
    if value is not None and not isinstance(value, StringAttr):
        raise InvalidOpError(module, f"{key} must be a string")
    return None if value is None else value.data


def _places_for_weights(path: Path, name: str | None) -> list[Path]:
    """Under the recorded name, or under the text's own if the two files were renamed together."""
    texts = (path, Path(os.path.realpath(path)))
    recorded = [text.parent / name for text in texts if name]
    return [*recorded, *map(weights_beside, texts)]


def _stored_array(file: WeightsFile, name: str, type_: Attribute) -> Array:
    stored, dtype = file.weights.get(name, Weight(name)).array, dtype_of(type_)
    if stored is None:
        raise FormatError(f"the weights file {file.path} has no array {name!r}")
    if (stored.shape, stored.dtype) != (shape_of(type_), storage_dtype(dtype)):
        found = f"{stored.dtype}{[*stored.shape]}"
        raise FormatError(f"{name!r} is {type_}, but {found} in the weights file {file.path}")
    array = stored.astype(dtype, copy=False)
    if array is not stored and (array.astype(stored.dtype) != stored).any():
        raise FormatError(f"{name!r} in the weights file {file.path} does not fit in {dtype}")
    return array


def _resource_to_parameter(op: Operation, blobs: dict[str, memoryview]) -> None:
    for value in (*op.properties.values(), *op.attributes.values()):
        if not isinstance(value, DenseResourceAttr):
            continue
        key = value.resource_handle.data
        if op.name != "arith.constant" or op.result_types != (value.type,):
            raise FormatError("a dense_resource can only be the value of an arith.constant")
        if key == header.ELIDED:
            parameter = parameter_of_type(Weight(key), value.type)
        elif key in blobs:
            parameter = ParameterOp(key, blob_array(blobs[key], value.type))
        else:
            raise FormatError(f"the file has no data for dense_resource<{key}>")
        parameter.location = op.location
        Rewriter.replace_op(op, parameter)
        return
