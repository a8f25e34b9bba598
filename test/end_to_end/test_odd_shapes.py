"""Seeded random layers whose sizes fall on both sides of every tile and vector width."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.hard_cases import Net, trained
from support.paths import NATIVE_PATHS, assert_matches_eager
from torch import nn

WIDTHS = (1, 2, 3, 5, 7, 8, 15, 16, 17, 24, 31, 33, 47, 64, 65, 97, 130)
QUICK_SEEDS, ALL_SEEDS = 8, 100


def extents(rng, rank, choices):
    return tuple(rng.choice(choices) for _ in range(rank))


def input_for(rng, channels, kernel, dilation):
    sizes = [(k - 1) * d + rng.randint(1, 20) for k, d in zip(kernel, dilation, strict=True)]
    return torch.randn(rng.choice((1, 1, 2, 3)), channels, *sizes)


def with_epilogue(rng, layer, x):
    activation = rng.choice((nn.Identity(), nn.ReLU(), nn.ReLU6(), nn.GELU(), nn.SiLU()))
    layer.eval()
    if rng.random() < 0.5:
        return nn.Sequential(layer, activation), (x,)
    net = Net(
        lambda m, x, skip: m.activation(m.layer(x) + skip), layer=layer, activation=activation
    )
    return net, (x, torch.randn_like(layer(x)))


def convolution_of(rng, inputs, outputs, groups):
    rank = rng.choice((1, 2, 2, 2))
    kernel = rng.choice([(1,) * rank, (3,) * rank, extents(rng, rank, (1, 2, 3, 5, 7))])
    dilation, stride = extents(rng, rank, (1, 1, 1, 2)), extents(rng, rank, (1, 1, 2, 3))
    padding = tuple(rng.choice((0, k // 2, k // 2, k)) for k in kernel)
    conv, norm = {1: (nn.Conv1d, nn.BatchNorm1d), 2: (nn.Conv2d, nn.BatchNorm2d)}[rank]
    layer = conv(inputs, outputs, kernel, stride, padding, dilation, groups, rng.random() < 0.5)
    if rng.random() < 0.5:
        layer = nn.Sequential(layer, trained(norm(outputs)))
    return with_epilogue(rng, layer, input_for(rng, inputs, kernel, dilation))


def convolution(rng):
    return convolution_of(rng, rng.choice(WIDTHS), rng.choice(WIDTHS), groups=1)


def grouped_convolution(rng):
    groups = rng.choice((2, 3, 5))
    return convolution_of(rng, *(groups * n for n in extents(rng, 2, WIDTHS[:10])), groups)


def depthwise_convolution(rng):
    channels = rng.choice(WIDTHS)
    return convolution_of(rng, channels, channels * rng.choice((1, 1, 1, 2)), channels)


def pooling(rng):
    kernel, stride = extents(rng, 2, (1, 2, 3, 5)), extents(rng, 2, (1, 2, 3))
    dilation = extents(rng, 2, (1, 1, 2))
    window = (kernel, stride, tuple(rng.randint(0, k // 2) for k in kernel))
    ceil_mode, counts_padding = extents(rng, 2, (False, True))
    pools = nn.ModuleList(
        [
            nn.MaxPool2d(*window, dilation, ceil_mode=ceil_mode),
            nn.AvgPool2d(*window, ceil_mode, counts_padding),
            nn.AdaptiveAvgPool2d(extents(rng, 2, (1, 1, 2, 5))),
        ]
    )
    # A convolution in front puts the pools in the layout that real networks give them.
    channels = rng.choice(WIDTHS)
    stem = rng.choice((nn.Identity(), nn.Conv2d(channels, channels, 1)))
    net = Net(lambda m, x: tuple(pool(m.stem(x)) for pool in m.pools), pools=pools, stem=stem)
    return net, (input_for(rng, channels, kernel, dilation),)


def linear(rng):
    rows = (*extents(rng, rng.randint(0, 1), (1, 2, 3)), rng.choice(WIDTHS))
    inputs, outputs = extents(rng, 2, (*WIDTHS, 385, 1001))
    layer = nn.Linear(inputs, outputs, bias=rng.random() < 0.7)
    return with_epilogue(rng, layer, torch.randn(*rows, inputs))


def matmul(rng):
    m, k, n = extents(rng, 3, WIDTHS)
    batch = extents(rng, rng.randint(0, 2), (1, 2, 3))
    left = torch.randn(*batch, m, k)
    broadcast = [rng.choice((1, extent)) for extent in batch[rng.randint(0, len(batch)) :]]
    if rng.random() < 0.5:
        return Net(lambda _, a, b: a @ b.mT), (left, torch.randn(*broadcast, n, k))
    return Net(lambda _, a, b: a @ b), (left, torch.randn(*broadcast, k, n))


def attention(rng):
    batch, key_heads, group = extents(rng, 3, (1, 2, 3))
    queries, keys = extents(rng, 2, WIDTHS)
    depth, value_depth = extents(rng, 2, WIDTHS[:14])
    inputs = (
        torch.randn(batch, key_heads * group, queries, depth),
        torch.randn(batch, key_heads, keys, depth),
        torch.randn(batch, key_heads, keys, value_depth),
    )
    masks = (None, torch.rand(batch, 1, 1, keys) > 0.3, torch.randn(queries, keys))
    mask = rng.choice(masks)
    options = {"is_causal": mask is None and rng.random() < 0.5, "enable_gqa": group > 1}
    net = Net(lambda _, *tensors: F.scaled_dot_product_attention(*tensors, **options))
    return net, inputs if mask is None else (*inputs, mask)


FAMILIES = (
    convolution,
    grouped_convolution,
    depthwise_convolution,
    pooling,
    linear,
    matmul,
    attention,
)
SEEDS = [
    pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK_SEEDS))
    for seed in range(ALL_SEEDS)
]


@pytest.mark.parametrize("path", NATIVE_PATHS)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(6)
def test_matches_eager(family, seed, path):
    torch.manual_seed(seed)
    with torch.no_grad():
        model, inputs = family(random.Random(f"{family.__name__}{seed}"))
    assert_matches_eager(path, model.eval(), inputs)
