"""Plan, then emit: a planner gives launches of kernel specs, and a spec generates one function.

Hot ops have tuned generators. Every other op goes through linalg and the general vectorizer.
"""

from itc_mlir.lowering.kernels.conversion import ConvertToKernels, plan_kernels, write_plan

__all__ = ["ConvertToKernels", "plan_kernels", "write_plan"]
