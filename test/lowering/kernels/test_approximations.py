"""The vector code for `exp`, `erf` and `tanh`, against double precision."""

import numpy as np
import pytest
import torch
from scipy import special
from support.op_case import build_module

from itc_mlir.backends.native import compile_native
from itc_mlir.dialects import itc

MAGNITUDES = np.concatenate([np.geomspace(1e-30, 200, 20_000), np.linspace(0, 12, 20_001)])
INPUTS = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.inf, -np.inf, np.nan]]).astype(np.float32)


@pytest.mark.parametrize(
    ("op", "exact"), [(itc.ExpOp, np.exp), (itc.ErfOp, special.erf), (itc.TanhOp, np.tanh)]
)
def test_within_a_few_last_places(op, exact):
    (got,) = compile_native(build_module(op, INPUTS))(INPUTS)
    with np.errstate(over="ignore"):
        expected = exact(INPUTS.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(got, expected, rtol=5e-7, atol=3e-45)


@pytest.mark.parametrize("op", [itc.SigmoidOp, itc.SiluOp])
def test_the_short_exp_of_a_sigmoid_overflows_where_pytorchs_does(op):
    x = np.concatenate([INPUTS, np.linspace(-90, -85, 5000, dtype=np.float32)])
    function = torch.sigmoid if op is itc.SigmoidOp else torch.nn.functional.silu
    (got,) = compile_native(build_module(op, x))(x)
    np.testing.assert_allclose(got, function(torch.from_numpy(x)), rtol=7e-7, atol=3e-45)


@pytest.mark.parametrize("op", [itc.ErfOp, itc.TanhOp])
def test_saturates_exactly(op):
    """Otherwise GELU of a large negative number would not be zero."""
    x = np.array([-1e30, -20, 20, 1e30], np.float32)
    np.testing.assert_array_equal(compile_native(build_module(op, x))(x)[0], np.sign(x))
