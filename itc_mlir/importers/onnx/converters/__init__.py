"""A converter for each ONNX op. Importing a module registers its converters."""

from itc_mlir.importers.onnx.converters import (  # noqa: F401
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
