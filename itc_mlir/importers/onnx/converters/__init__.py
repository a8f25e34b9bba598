"""A converter for each ONNX op. Importing a module registers its converters."""

from itc_mlir.importers.onnx.converters import (  # noqa: F401
    control,
    detection,
    elementwise,
    indexing,
    layers,
    movement,
    quantized,
    random,
    recurrent,
    reductions,
    resizing,
    runtime_attention,
    runtime_layers,
    runtime_products,
    sequences,
    signals,
    windows,
)
