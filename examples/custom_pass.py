"""A pass of your own, run among ITC's with no change to ITC.

python -m examples.custom_pass
"""

import math
from dataclasses import dataclass

import torch
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

import itc_mlir as itc
from itc_mlir.dialects.itc import ConstantOp, DivOp, MulOp, constant_value
from itc_mlir.transforms.driver import apply_rules


def multiply_by_reciprocal(op: DivOp) -> SSAValue | None:
    """`x / 8` to `x * 0.125`. Only a power of two has an exact reciprocal."""
    divisor = constant_value(op.rhs)
    if divisor is None or divisor.ndim or divisor.dtype.kind != "f":
        return None
    mantissa, exponent = math.frexp(divisor.item())
    if abs(mantissa) != 0.5 or abs(exponent) > 100:
        return None
    return MulOp(op.lhs, ConstantOp(1 / divisor).result).result


@dataclass(frozen=True)
class DivideToMultiply(ModulePass):
    """Turn divisions by a power of two into products."""

    name = "divide-to-multiply"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_rules(op, [multiply_by_reciprocal])


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.relu() / 8


if __name__ == "__main__":
    module = itc.import_torch(Model().eval(), (torch.randn(4),))
    itc.run_pipeline(module, ["simplify", DivideToMultiply(), "fuse-and-lay-out"])
    print(module)
