"""From a module to text and weights."""

import io
import math
import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    UnknownLoc,
    i64,
)
from xdsl.ir import Attribute, Operation
from xdsl.rewriter import Rewriter

from itc_mlir.dialects.itc import ParameterOp, Weight, WeightAttr
from itc_mlir.dialects.origin import printed_location
from itc_mlir.dialects.types import Array, shape_of, storage_dtype
from itc_mlir.ir.storage import header
from itc_mlir.ir.storage.resources import write_resources
from itc_mlir.ir.storage.verification import verify
from itc_mlir.ir.storage.weights import WeightsFile, replacing_weights, writable_beside
from itc_mlir.ir.storage.workarounds import ExactPrinter
from itc_mlir.support.errors import FormatError
from itc_mlir.support.files import PathLike, replacing


@dataclass(frozen=True)
class Detail:
    """What printed text shows."""

    debug_info: bool = False
    """Whether an op that names no source file shows its place in the text that it was read from."""
    most_elements: int | None = None
    """A constant or weight with more elements is printed without its values."""

    def shown(self, arrays: dict[str, Array]) -> dict[str, Array]:
        most = math.inf if self.most_elements is None else self.most_elements
        return {name: array for name, array in arrays.items() if array.size <= most}


USUAL = Detail()


def save(module: ModuleOp, path: PathLike, *, generic: bool = False) -> None:
    """Write `module` to `path`, and its weights to a `.safetensors` file beside it.

    If writing fails or is killed, the earlier pair of files still loads. `generic` asks for MLIR's
    generic op syntax.
    """
    write_file(module, path, generic, USUAL)


def write_file(module: ModuleOp, path: PathLike, generic: bool, detail: Detail) -> None:
    verify(module)
    final = Path(os.path.realpath(path))
    if os.path.exists(final) and not final.is_file():
        raise FormatError(f"cannot write {path}: it is not a regular file")
    if not os.path.isdir(final.parent):
        raise FormatError(f"cannot write {path}: the folder {final.parent} does not exist")
    copy, weights = _with_distinct_names(module)
    file = WeightsFile(writable_beside(final), weights)
    # A weights file must hold every parameter, so where some have no values it goes in the text.
    has_file = weights and all(weight.array is not None for weight in weights.values())
    if has_file:
        _refer_to(copy, file, file.path.name)
    with (
        replacing_weights(file) if has_file else nullcontext(),
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8") as stream,
    ):
        print_module(copy, stream, generic, detail)
        _append_weights(stream, {} if has_file else weights, detail)


def write_stream(
    module: ModuleOp,
    stream: TextIO,
    source: WeightsFile | None = None,
    generic: bool = False,
    detail: Detail = USUAL,
) -> None:
    """Write text that loads from any folder, for a pipe.

    It refers to `source` for the weights that are in there. The others follow the module in hex,
    unless a terminal would show them.
    """
    copy, weights = _with_distinct_names(module)
    known = source.weights if source else {}
    derived = {name: weight for name, weight in weights.items() if known.get(name) != weight}
    if source and len(derived) < len(weights):
        _refer_to(copy, source, str(source.path.absolute()))
    print_module(copy, stream, generic, detail)
    _append_weights(stream, derived, detail)


def _append_weights(stream: TextIO, weights: dict[str, Weight], detail: Detail) -> None:
    arrays = detail.shown({name: x.array for name, x in weights.items() if x.array is not None})
    if arrays and stream.isatty():
        stream.write(f"// {len(arrays)} weights are not shown; a pipe or -o gets them\n")
    elif arrays:
        write_resources(stream, arrays)


def print_module(
    module: ModuleOp,
    stream: TextIO,
    generic: bool = False,
    detail: Detail = USUAL,
    aliases_first: bool = False,
) -> None:
    """Write the ops and their locations, without weights. xDSL needs the aliases first."""
    if detail.most_elements is not None:
        _elide(module := module.clone(), detail.most_elements)
    printer = _ModulePrinter(ops := io.StringIO(), generic, detail)
    printer.print_op(module)
    aliases = "".join(f"{alias} = {location}\n" for location, alias in printer.aliases.items())
    stream.writelines(
        [aliases, ops.getvalue(), "\n"] if aliases_first else [ops.getvalue(), "\n", aliases]
    )


class _ModulePrinter(ExactPrinter):
    """Keeps locations out of the way: as aliases, and only where they differ from the parent's."""

    def __init__(self, stream: TextIO, generic: bool, detail: Detail) -> None:
        super().__init__(stream=stream, print_generic_format=generic)
        self.aliases: dict[Attribute, str] = {}
        self._debug_info = detail.debug_info

    def print_op(self, op: Operation) -> None:
        super().print_op(op)
        location, parent = printed_location(op.location, self._debug_info), op.parent_op()
        if not isinstance(location, UnknownLoc) and not (
            parent and printed_location(parent.location, self._debug_info) == location
        ):
            alias = self.aliases.setdefault(location, f"#loc{len(self.aliases)}")
            self.print_string(f" loc({alias})")


def _elide(module: ModuleOp, most_elements: int) -> None:
    from xdsl.dialects import arith

    for op in list(module.walk()):
        held = op.properties.get("value")
        is_dense = isinstance(held, DenseIntOrFPElementsAttr | DenseResourceAttr)
        if (
            is_dense
            and op.name.endswith(".constant")
            and math.prod(shape_of(held.type)) > most_elements
        ):
            elided = arith.ConstantOp(DenseResourceAttr.from_params(header.ELIDED, held.type))
            elided.location = op.location
            Rewriter.replace_op(op, elided)


def _with_distinct_names(module: ModuleOp) -> tuple[ModuleOp, dict[str, Weight]]:
    """A versioned copy in which each name stands for one array, and the arrays to store."""
    copy = module.clone()
    copy.attributes[header.VERSION] = IntegerAttr(header.FORMAT_VERSION, i64)
    parameters = [op for op in copy.walk() if isinstance(op, ParameterOp)]
    wanted = Counter(op.weight.data.name for op in parameters)
    stored, copies, name_of = dict[str, Weight](), Counter[str](), dict[tuple[str, str], str]()
    for op in parameters:
        weight, name = op.weight.data, op.weight.data.name
        identity = (name, weight.digest if wanted[name] > 1 else "")
        if identity not in name_of:
            # safetensors keeps one name for itself.
            while (
                name in stored or name == "__metadata__" or (name != weight.name and wanted[name])
            ):
                copies[weight.name] += 1
                name = f"{weight.name}#{copies[weight.name] + 1}"
            array = weight.array
            if array is not None:
                array = np.asarray(array, storage_dtype(array.dtype), order="C")
            name_of[identity], stored[name] = name, Weight(name, array)
        op.properties["weight"] = WeightAttr(Weight(name_of[identity]))
    return copy, stored


def _refer_to(module: ModuleOp, file: WeightsFile, path: str) -> None:
    try:
        path.encode()
    except UnicodeEncodeError:
        raise FormatError(f"the name of the weights file is not valid Unicode: {path!r}") from None
    module.attributes[header.WEIGHTS_FILE] = StringAttr(path)
    module.attributes[header.WEIGHTS_DIGEST] = StringAttr(file.digest)
