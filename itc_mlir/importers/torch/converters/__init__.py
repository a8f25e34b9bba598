"""Converters from ATen ops to `itc` ops, by family. Importing a family registers it."""

from itc_mlir.importers.torch.converters import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    creation,
    indexing,
    maths,
    matrices,
    movement,
    normalization,
    pooling,
    products,
    recurrent,
    reduction,
    resizing,
    selection,
    sorting,
    special,
)
from itc_mlir.importers.torch.converters.registry import CONVERTERS, Call, converter_of

__all__ = ["CONVERTERS", "Call", "converter_of"]
