"""The reference semantics, in NumPy, of the `itc` stage and of the linalg that ITC emits."""

from itc_mlir.ir.interpreter import itc, linalg  # noqa: F401 (registers the evaluators)
from itc_mlir.ir.interpreter.entry import interpret
from itc_mlir.ir.interpreter.execution import evaluate, values_read

__all__ = ["evaluate", "interpret", "values_read"]
