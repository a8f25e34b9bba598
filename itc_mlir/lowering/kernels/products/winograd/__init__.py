"""3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications."""

from itc_mlir.lowering.kernels.products.winograd.kernel import run_winograd
from itc_mlir.lowering.kernels.products.winograd.plan import winograd_plans

__all__ = ["run_winograd", "winograd_plans"]
