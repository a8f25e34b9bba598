"""Raising from linalg to `itc`, which gives other tools' MLIR the tuned kernels.

Each op is raised by itself, to `itc` ops on whole tensors. Rewrite rules then put the larger ops
back together. What cannot be raised stays, and runs as a general loop nest.
"""

from itc_mlir.importers.linalg.conversion import RaiseLinalg

__all__ = ["RaiseLinalg"]
