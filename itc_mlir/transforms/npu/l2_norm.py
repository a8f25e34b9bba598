"""RMS norm as L2 normalization, which NPUs have a kernel for.

g * rms_norm(x)   becomes   (g * sqrt(features)) * l2_norm(x)
"""

import warnings
from dataclasses import dataclass
from math import sqrt

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import F64, Array, shape_of
from itc_mlir.support.errors import InputError
from itc_mlir.transforms.driver import function_blocks, replace
from itc_mlir.transforms.handover.form import scalar, simplify_unless_quantized
from itc_mlir.transforms.values import derived, either_order, readers


@dataclass(frozen=True)
class RmsNormToL2(ModulePass):
    """Turn each RMS norm into `itc.l2_norm`, which exports as LpNormalization.

    That op has no epsilon. If dropping epsilon would change a norm's result by more than
    `tolerance`, the norm is kept, with a warning.
    """

    name = "rms-norm-to-l2"

    data: str | None = None
    """Inputs to check each norm on, as for `calibrate`. A norm without epsilon needs none."""
    tolerance: float = 1e-3
    """The share by which any row of a norm's result may grow."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not self.tolerance >= 0:
            raise InputError(f"the tolerance must not be negative, but it is {self.tolerance}")
        simplify_unless_quantized(op)
        blocks = function_blocks(op)
        norms = [one for block in blocks for one in block.ops if isinstance(one, itc.RmsNormOp)]
        growth = {} if self.data is None else _growth(op, self.data)
        for norm in norms:
            if norm.epsilon.value.data and norm not in growth:
                warnings.warn(f"{describe(norm)} is kept: no data checks it", stacklevel=2)
            elif not growth.get(norm, 0) <= self.tolerance:
                warnings.warn(
                    f"{describe(norm)} is kept: without epsilon, its result would grow by "
                    f"{growth[norm]:.2%}",
                    stacklevel=2,
                )
            else:
                _rewrite(norm)


def _growth(module: ModuleOp, data: str) -> dict[itc.RmsNormOp, float]:
    """The most that dropping epsilon adds to any row of each norm's result."""
    # These are slow to import, and itc-opt imports every pass.
    from itc_mlir.ir.interpreter import interpret
    from itc_mlir.transforms.quantization.samples import items_of, samples_for

    growth = dict[itc.RmsNormOp, float]()

    def observe(value: SSAValue, array: Array) -> None:
        for norm in readers(value):
            if isinstance(norm, itc.RmsNormOp) and array.size:
                squares = np.square(array, dtype=F64).mean(-1)
                # A row of zeros gives zeros either way.
                least = squares[squares != 0].min(initial=np.inf)
                seen = np.sqrt(1 + norm.epsilon.value.data / least) - 1
                growth[norm] = float(np.maximum(growth.get(norm, 0), seen))

    for sample in samples_for(module, items_of(data)):
        interpret(module, *sample, observe=observe)
    return growth


def _rewrite(norm: itc.RmsNormOp) -> None:
    unit, factor = itc.L2NormOp(norm.input).result, sqrt(shape_of(norm.input)[-1])
    product = next(readers(norm.result), None)
    if isinstance(product, itc.MulOp) and norm.result.has_one_use():
        for _, gain in either_order(product):
            if (array := itc.constant_value(gain)) is not None:
                replace(product, itc.MulOp(unit, derived(array * factor, gain, "scaled")).result)
                return
    replace(norm, itc.MulOp(unit, scalar(factor, unit)).result)
