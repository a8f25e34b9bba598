"""Attention skips the keys that a mask hides, and still gives PyTorch's result."""

from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.hard_cases import Net
from support.targets import RUNNABLE_TARGETS

import itc_mlir as itc
from itc_mlir.support.targets import TARGETS

WIDTHS = {TARGETS[target].lanes: target for target in sorted(RUNNABLE_TARGETS)}


def attention(_, query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask[:, None, None])


def padded_batch(length, is_additive):
    """Its rows show no key, every key, all but the first, one key, and some with holes."""
    ends = torch.tensor([0, length, length, 1, *torch.randint(1, length + 1, (4,))])
    mask = torch.arange(length) < ends[:, None]
    mask[2, 0] = False
    mask[6:] &= torch.rand(2, length) < 0.7
    terms = torch.randn(mask.shape).masked_fill(~mask, -inf)
    return *torch.randn(3, len(ends), 2, length, 20), terms if is_additive else mask


def assert_like_eager(fast, inputs):
    np.testing.assert_allclose(fast(*inputs), attention(None, *inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("target", WIDTHS.values())
@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize("length", [5, 37, 128, 301, "any"])
@pytest.mark.sampled(4)
def test_any_padding(length, is_additive, target):
    torch.manual_seed(0)
    lengths = [9, 2, 16, 17, 64, 129, 270] if length == "any" else [length] * 3
    batches = [padded_batch(length, is_additive) for length in lengths]
    varying = torch.export.Dim("length")
    axes = (*[{2: varying}] * 3, {1: varying}) if length == "any" else False
    fast = itc.compile(Net(attention).eval(), batches[0], target=target, dynamic=axes)
    assert any(step.kernel.startswith("attention") for step in fast.executable.program.steps)
    for inputs in batches:
        assert_like_eager(fast, inputs)


def test_what_is_not_finite_spoils_its_head_from_behind_the_mask():
    torch.manual_seed(0)
    query, key, value, _ = padded_batch(70, is_additive=False)
    mask = (torch.arange(70) < 9).expand(len(query), -1).clone()
    fast = itc.compile(Net(attention).eval(), (query, key, value, mask))
    key[0, 1, 69, 19], value[1, 0, 9, 0], value[2, 1, 40, 17] = nan, inf, nan
    assert fast(query, key, value, mask).isnan().flatten(2).any(2).sum() == 3
    assert_like_eager(fast, (query, key, value, mask))


def test_a_large_finite_term_does_not_hide_a_key():
    torch.manual_seed(0)
    *tensors, terms = padded_batch(40, is_additive=True)
    inputs = (*tensors, terms.clamp(min=torch.finfo().min))
    assert_like_eager(itc.compile(Net(attention).eval(), inputs), inputs)


def windowed(_, query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask)


@pytest.mark.parametrize("target", WIDTHS.values())
@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.sampled(2)
@pytest.mark.filterwarnings("ignore:axis")
def test_a_window_with_blind_queries_and_a_nan_outside_it(varies, is_additive, target):
    def inputs(queries, keys):
        mask = (torch.arange(queries)[:, None] - torch.arange(keys)).abs() < 20
        mask = torch.stack([mask, mask.flip(1), torch.rand(mask.shape) < 0.02])
        terms = torch.randn(mask.shape).masked_fill(~mask, -inf)
        key, value = torch.randn(2, 2, 3, keys, 10)
        value[1, 0, -1, 3] = nan
        return torch.randn(2, 3, queries, 10), key, value, terms if is_additive else mask

    torch.manual_seed(0)
    fast = itc.compile(Net(windowed).eval(), inputs(411, 333), target=target, dynamic=varies)
    for sizes in [(411, 333), *[(2, 150), (49, 7), (145, 145)] * varies]:
        call = inputs(*sizes)
        np.testing.assert_allclose(fast(*call), windowed(None, *call), rtol=1e-4, atol=1e-5)
