"""A converter for each ONNX op. Importing a module registers its converters."""

from itc_mlir.formats.onnx.importing.converters import (  # noqa: F401
    control,
    elementwise,
    indexing,
    layers,
    movement,
    quantized,
    recurrent,
    reductions,
    resizing,
    windows,
)
