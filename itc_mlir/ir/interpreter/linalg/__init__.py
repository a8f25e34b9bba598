"""The evaluators of the linalg stage. Importing registers them.

Signless integers are held as signed arrays, `i1` as `bool` and `index` as `int64`.
"""

from itc_mlir.ir.interpreter.linalg import generic, loops, scalars, tensors  # noqa: F401
