"""`itc.accelerate`: a copy of a model whose modules run as native code when they are called."""

from itc_mlir.pytorch.accelerating.entry import accelerate

__all__ = ["accelerate"]
