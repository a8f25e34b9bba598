"""`itc.export`."""

from inspect import signature
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from itc_mlir.support.errors import InputError
from itc_mlir.support.files import PathLike

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

# Imported on use, since a format may need an optional package.
_WRITERS = {
    "linalg": "itc_mlir.exporters.mlir_text:export_linalg",
    "onnx": "itc_mlir.exporters.onnx.files:export_onnx",
    "aimet": "itc_mlir.exporters.onnx.files:export_aimet",
}


def export(
    module: "ModuleOp",
    path: PathLike,
    format: str = "linalg",
    *,
    opset: int | None = None,
    version: str | None = None,
) -> None:
    """Write the module for other tools, without changing it.

    "linalg" is one self-contained MLIR file of upstream dialects, with the entry point `@main`.
    "onnx" is float or quantized, as the module is, in `opset` 21 unless another is given.
    "aimet" is the float ONNX graph, and beside it a `.encodings` file of the given `version`:
    "0.6.1", "1.0.0" (the default), "2.0.0", or "torch" for the form that is keyed by layer.
    """
    from xdsl.dialects.builtin import ModuleOp

    from itc_mlir.compiler.pipeline import raise_if_needed
    from itc_mlir.dialects.module import require_weights

    if format not in _WRITERS:
        raise InputError(f"unknown format {format!r}; the formats are {', '.join(_WRITERS)}")
    if not isinstance(module, ModuleOp):
        raise InputError(
            f"export takes a module, not {type(module).__name__}; itc.import_torch makes one"
        )
    given = {"opset": opset, "version": version}
    options = {name: value for name, value in given.items() if value is not None}
    writer = resolve_name(_WRITERS[format])
    if unknown := options.keys() - signature(writer).parameters.keys():
        raise InputError(f"the format {format!r} has no {min(unknown)}")
    require_weights(module)
    if format != "linalg":
        raise_if_needed(module := module.clone())
    writer(module, path, **options)
