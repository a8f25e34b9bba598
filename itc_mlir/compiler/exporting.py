"""`itc.export`."""

from pkgutil import resolve_name

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.errors import InputError
from itc_mlir.files import PathLike

# Imported on use, since a format may need an optional package.
_WRITERS = {"linalg": "itc_mlir.backends.mlir_text:export_linalg"}


def export(module: ModuleOp, path: PathLike, format: str = "linalg") -> None:
    """Write the module for other tools, without changing it.

    "linalg" is one self-contained MLIR file of upstream dialects, with the entry point `@main`.
    """
    if format not in _WRITERS:
        raise InputError(f"unknown format {format!r}; the formats are {', '.join(_WRITERS)}")
    if not isinstance(module, ModuleOp):
        raise InputError(
            f"export takes a module, not {type(module).__name__}; itc.import_torch makes one"
        )
    resolve_name(_WRITERS[format])(module, path)
