"""Verification is given results that are wrong on purpose, and right ones that look wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.hard_cases import Net

from itc_mlir import MismatchError
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.pytorch.verification import verify_call


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(function, inputs, got):
    verify_call(Net(lambda _, *tensors: function(*tensors)), Arguments.of(inputs, {}), got)


def with_element(tensor, value):
    changed = tensor.clone()
    changed[1, 2] = value
    return changed


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda y: y[None], r"float32\[1, 30, 40\], but eager gives float32\[30, 40\]"),
        (lambda y: y.double(), "is float64"),
        (lambda y: (y, y), "the outputs are"),
        (lambda y: with_element(y, y[1, 2] * 1.01 + y.std() / 50), r"1 of 1200 .* at \[1, 2\]"),
        (lambda y: with_element(y, math.nan), "it is nan"),
        (lambda y: with_element(y, math.inf), "it is inf"),
        (lambda y: y.bfloat16().float(), "elements differ"),
        (torch.zeros_like, "1200 of 1200"),
    ],
)
@pytest.mark.parametrize("scale", [1.0, 1e-20, 1e20])
def test_faults_are_caught_at_any_scale(corrupt, message, scale):
    a, b = torch.randn(30, 50) * scale, torch.randn(50, 40)
    with pytest.raises(MismatchError, match=message):
        check(torch.matmul, (a, b), corrupt(a @ b))


@pytest.mark.parametrize(
    ("expected", "got"), [(math.nan, 0), (math.inf, -math.inf), (-math.inf, 0)]
)
def test_nan_and_infinity_must_stay_in_place(expected, got):
    x = with_element(torch.randn(3, 4), expected)
    check(torch.neg, (x,), -x)
    with pytest.raises(MismatchError):
        check(torch.neg, (x,), with_element(-x, -got))


def test_huge_values_do_not_hide_errors_in_the_rest():
    x = torch.randn(8, 8).masked_fill(torch.ones(8, 8).triu() > 0, torch.finfo().min)
    with pytest.raises(MismatchError):
        check(torch.clone, (x,), x + 0.1)


def test_large_integers_are_compared_exactly():
    x = torch.tensor([2**60])
    with pytest.raises(MismatchError):
        check(torch.clone, (x,), x + 1)


def test_the_wrong_one_of_two_exact_ties_is_caught():
    x = torch.tensor([0.1, 0.7, 0.7])
    with pytest.raises(MismatchError):
        check(torch.argmax, (x,), torch.tensor(2))


def test_a_result_may_be_more_exact_than_eager():
    x = torch.tensor([-4.0, -5.0]).repeat(16)
    exact = F.gelu(x.double()).float()
    check(F.gelu, (x,), exact)
    with pytest.raises(MismatchError):
        check(F.gelu, (x,), exact - 1e-5)


def test_the_limits_of_float64_excuse_nothing():
    x = torch.tensor([math.inf, 1.0])
    with pytest.raises(MismatchError):
        check(torch.nan_to_num, (x,), torch.ones(2))


def test_near_ties_may_go_either_way():
    x = torch.rand(200, 1) + 1
    pairs = torch.cat([x, x.nextafter(x + 1)], dim=1)
    check(lambda t: t.argmax(1), (pairs,), torch.zeros(200, dtype=torch.int64))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(x + 1e5, (64,)),
        lambda x: (x - x.mean(1, keepdim=True)).sum(1),
        lambda x: (x * 1e5).sin(),
        lambda x: (x @ x.T * 1e4).softmax(0),
        lambda x: (x * 1e5).floor() % 2,
    ],
)
def test_ill_conditioned_results_pass_if_they_are_as_good_as_eagers(function):
    x = torch.randn(64, 64)
    check(function, (x,), function(x.double()).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_may_be_computed_in_float32(dtype):
    def function(x, w):
        for _ in range(6):
            x = F.layer_norm(x + F.gelu(x @ w), (32,))
        return x

    x, w = torch.randn(50, 32).to(dtype), (torch.randn(32, 32) / 6).to(dtype)
    right = function(x.float(), w.float()).to(dtype)
    check(function, (x, w), right)
    with pytest.raises(MismatchError):
        check(function, (x, w), right.roll(1))


def test_the_model_cannot_write_to_the_callers_inputs():
    x = torch.ones(3)
    check(lambda t: t.mul_(2), (x,), x * 2)
    assert x.tolist() == [1, 1, 1]
