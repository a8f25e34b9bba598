"""The evaluators of the `itc` ops, by the dialect's families. Importing registers them."""

from itc_mlir.ir.interpreter.itc import (  # noqa: F401
    cache,
    contraction,
    elementwise,
    indexing,
    movement,
    normalization,
    pooling,
    quantization,
    recurrent,
    reduction,
)
