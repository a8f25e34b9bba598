"""PyTorch to the `itc` dialect, through `torch.export`."""

from itc_mlir.frontend.entry import import_program, import_torch
from itc_mlir.frontend.nodes import is_supported, why_unsupported
from itc_mlir.frontend.program import ImportedProgram

__all__ = [
    "ImportedProgram",
    "import_program",
    "import_torch",
    "is_supported",
    "why_unsupported",
]
