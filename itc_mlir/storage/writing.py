"""From a module to text and weights."""

import os
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import TextIO

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr, UnknownLoc, i64
from xdsl.ir import Attribute, Operation

from itc_mlir.dialects.itc import ParameterOp, Weight, WeightAttr
from itc_mlir.dialects.types import storage_dtype
from itc_mlir.errors import FormatError
from itc_mlir.files import PathLike, replacing
from itc_mlir.storage import header
from itc_mlir.storage.resources import write_resources
from itc_mlir.storage.verification import verify
from itc_mlir.storage.weights import WeightsFile, replacing_weights, writable_beside
from itc_mlir.storage.workarounds import ExactPrinter


def save(module: ModuleOp, path: PathLike, *, generic: bool = False) -> None:
    """Write `module` to `path`, and its weights to a `.safetensors` file beside it.

    If writing fails or is killed, the earlier pair of files still loads. `generic` asks for MLIR's
    generic op syntax.
    """
    verify(module)
    final = Path(os.path.realpath(path))
    if os.path.exists(final) and not final.is_file():
        raise FormatError(f"cannot write {path}: it is not a regular file")
    if not os.path.isdir(final.parent):
        raise FormatError(f"cannot write {path}: the folder {final.parent} does not exist")
    copy, weights = _with_distinct_names(module)
    file = WeightsFile(writable_beside(final), weights)
    if weights:
        _refer_to(copy, file, file.path.name)
    with (
        replacing_weights(file) if weights else nullcontext(),
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8") as stream,
    ):
        print_module(copy, stream, generic)


def write_stream(
    module: ModuleOp, stream: TextIO, source: WeightsFile | None = None, generic: bool = False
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
    print_module(copy, stream, generic)
    if derived and stream.isatty():
        stream.write(f"// {len(derived)} weights are not shown; a pipe or -o gets them\n")
    elif derived:
        write_resources(stream, {name: np.asarray(item.array) for name, item in derived.items()})


def print_module(module: ModuleOp, stream: TextIO, generic: bool = False) -> None:
    """Write the ops and their locations, without weights."""
    printer = _ModulePrinter(stream, generic)
    printer.print_op(module)
    for location, alias in printer.aliases.items():
        printer.print_string(f"\n{alias} = ")
        printer.print_attribute(location)
    stream.write("\n")


class _ModulePrinter(ExactPrinter):
    """Keeps locations out of the way: as aliases, and only where they differ from the parent's."""

    def __init__(self, stream: TextIO, generic: bool) -> None:
        super().__init__(stream=stream, print_generic_format=generic)
        self.aliases: dict[Attribute, str] = {}

    def print_op(self, op: Operation) -> None:
        super().print_op(op)
        parent = op.parent_op()
        if not isinstance(op.location, UnknownLoc) and not (
            parent and parent.location == op.location
        ):
            alias = self.aliases.setdefault(op.location, f"#loc{len(self.aliases)}")
            self.print_string(f" loc({alias})")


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
            array = np.asarray(op.array, storage_dtype(op.array.dtype), order="C")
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
