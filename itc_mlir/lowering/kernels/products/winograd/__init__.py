"""Convolution by Winograd's method, in patches of four outputs along each axis."""

from itc_mlir.lowering.kernels.products.winograd.kernel import run_winograd
from itc_mlir.lowering.kernels.products.winograd.lines import LineTiling, line_plans, run_lines
from itc_mlir.lowering.kernels.products.winograd.plan import winograd_plans

__all__ = ["LineTiling", "line_plans", "run_lines", "run_winograd", "winograd_plans"]
