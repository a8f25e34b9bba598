"""The vector code for transcendental functions, against double precision."""

import numpy as np
import pytest
import torch
from scipy import special
from support.op_case import build_module

from itc_mlir.compiler.backend.native import compile_native
from itc_mlir.dialects import itc

MAGNITUDES = np.concatenate([np.geomspace(1e-30, 200, 20_000), np.linspace(0, 12, 20_001), [88.72]])
INPUTS = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.inf, -np.inf, np.nan]]).astype(np.float32)


@pytest.mark.parametrize(
    ("op", "exact"),
    [(itc.ExpOp, np.exp), (itc.Expm1Op, np.expm1), (itc.ErfOp, special.erf), (itc.TanhOp, np.tanh)],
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


_BITS = np.random.default_rng(0).integers(0, 2**64, (2, 50_000), dtype=np.uint64)
_EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, np.inf, -np.inf, np.nan, 1e-45, 3e38, np.pi, -np.pi / 2]
LEFT, RIGHT = (
    np.concatenate([bits.view(np.float32), moderate, edges.flatten()], dtype=np.float32)
    for bits, moderate, edges in zip(
        _BITS, (INPUTS, np.roll(INPUTS, 900)), np.meshgrid(_EDGES, _EDGES), strict=True
    )
)


@pytest.mark.parametrize(
    ("op", "exact"),
    [
        *((itc.LogOp, np.log), (itc.Log1pOp, np.log1p)),
        *((itc.SinOp, np.sin), (itc.CosOp, np.cos), (itc.Atan2Op, np.arctan2)),
        (itc.RemOp, np.fmod),
    ],
)
def test_nearly_always_correctly_rounded_for_any_float(op, exact):
    inputs = (LEFT, RIGHT)[: exact.nin]
    (got,) = compile_native(build_module(op, *inputs))(*inputs)
    with np.errstate(all="ignore"):
        expected = exact(*(x.astype(np.float64) for x in inputs)).astype(np.float32)
    np.testing.assert_allclose(got, expected, rtol=0 if op is itc.RemOp else 1.2e-7, atol=0)
    known = ~np.isnan(expected)
    assert np.mean(got[known] != expected[known]) < 0.002
    np.testing.assert_array_equal(np.signbit(got[known]), np.signbit(expected[known]))


@pytest.mark.parametrize(("op", "exact"), [(itc.ExpOp, np.exp), (itc.LogOp, np.log)])
def test_double_precision(op, exact):
    x = np.concatenate([_BITS[0].view(np.float64), INPUTS * 4, _EDGES, [5e-324, 709.7, -745]])
    (got,) = compile_native(build_module(op, x))(x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, exact(x), rtol=3e-16, atol=5e-324)
