"""Lowering to the loop stage: kernels of scf, vector and arith, and a `@main` that launches them.

Hot ops have tuned generators. Every other op goes through linalg and the general vectorizer.
"""

from itc_mlir.lowering.kernels.conversion import ConvertToKernels, lower_to_kernels

__all__ = ["ConvertToKernels", "lower_to_kernels"]
