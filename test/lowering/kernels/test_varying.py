"""Every tail of every tuned kernel, from one compile, with guards around the buffers."""

from random import Random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.c_programs import needs_qemu, run_varying_from_c
from support.hard_cases import Net
from support.targets import RUNNABLE_TARGETS
from torch import nn

import itc_mlir as itc
from itc_mlir.lowering.kernels import plan_kernels
from itc_mlir.support.metrics import sqnr
from itc_mlir.support.targets import TARGETS
from tools.guard_pages import Guarded

LENGTHS = [*range(1, 36), 47, 48, 49, 63, 64, 65, 127, 128, 129, 145, 260, 700]


def heads(x):
    return x.unflatten(2, (2, -1)).transpose(1, 2)


def rotated(x):
    angles = torch.arange(x.shape[2])[:, None] * torch.linspace(0, 1, x.shape[3])
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def masked_attention(_, x):
    mask = (x[:, None, :, :1] + x[:, None, None, :, 1]) > -1
    return F.scaled_dot_product_attention(heads(x), heads(x).sin(), heads(x), mask)


def residual(m, x):
    """The last sum is written over its residual."""
    return (m.strided(x) + m.second(x)).relu().mean(1)


def conv(*sizes, **options):
    return nn.Conv2d(*sizes, **options)


MODELS = {
    "linear": (
        lambda: nn.Sequential(nn.Linear(24, 72), nn.LayerNorm(72), nn.Linear(72, 19)),
        (2, 60, 24),
    ),
    "matmul": (
        lambda: Net(lambda _, x: x @ x[:, :1, :, None].expand(-1, 1, -1, 20)[:, 0]),
        (2, 9, 24),
    ),
    "scores": (lambda: Net(lambda _, x: (x @ x.mT).relu() @ x / x.shape[1]), (2, 9, 24)),
    "shared factor": (lambda: Net(lambda _, x: (x @ x[0].T).tanh() + x[..., :1]), (2, 9, 24)),
    "softmax": (
        lambda: Net(lambda _, x: F.layer_norm(x.mT.softmax(2), x.shape[1:2], eps=0.1)),
        (2, 9, 3),
    ),
    "attention": (lambda: Net(masked_attention), (2, 9, 24)),
    "causal": (
        lambda: Net(
            lambda _, x: F.scaled_dot_product_attention(*[rotated(heads(x))] * 3, is_causal=True)
        ),
        (2, 9, 24),
    ),
    "lstm": (
        lambda: Net(lambda m, x: m.net(x)[0], net=nn.LSTM(5, 19, proj_size=6, bidirectional=True)),
        (4, 9, 5),
    ),
    "gru": (lambda: Net(lambda m, x: m.net(x)[0], net=nn.GRU(5, 19, batch_first=True)), (2, 9, 5)),
    "wide gru": (
        lambda: Net(
            lambda m, x: m.net(x)[0], net=nn.GRU(5, 229, batch_first=True, bidirectional=True)
        ),
        (2, 9, 5),
    ),
    "audio": (
        lambda: nn.Sequential(nn.Conv1d(1, 20, 5, 2, 2), nn.GELU(), nn.Conv1d(20, 8, 3, 1, 1)),
        (2, 1, 50),
    ),
    "lines": (
        lambda: nn.Sequential(
            nn.Conv1d(1, 36, 1), nn.Conv1d(36, 44, 7, 1, 9, 3), nn.Conv1d(44, 64, 16, 2, 8)
        ),
        (2, 1, 600),
    ),
    "runs": (
        lambda: Net(
            residual, strided=conv(3, 20, 3, stride=2, padding=1), second=conv(3, 20, 1, stride=2)
        ),
        (1, 3, 14, 14),
    ),
    "rows": (lambda: conv(3, 20, 3, padding=1), (1, 3, 70, 70)),
    "winograd": (
        lambda: nn.Sequential(conv(3, 64, 1), nn.ReLU(), conv(64, 64, 3, padding=1)),
        (1, 3, 28, 28),
    ),
    "groups": (
        lambda: nn.Sequential(conv(3, 128, 1), nn.ReLU(), conv(128, 128, 3, padding=1, groups=2)),
        (1, 3, 28, 28),
    ),
    "chain": (
        lambda: nn.Sequential(
            conv(3, 24, 1), nn.ReLU6(), conv(24, 24, 3, padding=1, groups=24), conv(24, 8, 1)
        ),
        (1, 3, 28, 28),
    ),
    "depthwise": (
        lambda: nn.Sequential(
            conv(3, 21, 1), conv(21, 21, 5, padding=2, groups=21), conv(21, 21, 3, 2, 1, groups=21)
        ),
        (1, 3, 28, 28),
    ),
    "pools": (
        lambda: nn.Sequential(
            conv(3, 18, 1), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(3, 1, 1)
        ),
        (1, 3, 28, 28),
    ),
}
CASES = [(name, None) for name in MODELS]
CASES += [("linear", preset) for preset in ("w8a8", "w8a16", "w8a8-dynamic", "w4a8-dynamic")]
CASES += [(name, "w8a8") for name in ("runs", "winograd", "groups", "chain", "depthwise")]
KERNELS = {
    "winograd": "winograd",
    "lines": "winograd",
    "groups": "winograd",
    "chain": "conv_depthwise_conv",
    "causal": "rotary",
    "gru": "recurrent",
    "wide gru": "jump",
    "attention": "attention",
    "softmax": "softmax",
    "matmul": "matmul",
    "scores": "matmul",
}


def prepared(name, preset, lengths):
    """The optimized module, and inputs with what they should give."""
    torch.manual_seed(0)
    build, example = MODELS[name]
    model, rng = build().eval(), Random(name)
    varying = [0, 2, 3][: len(example) - 1] if example[1] in (1, 3) else [0, 1]
    axes = dict.fromkeys(varying, torch.export.Dim.DYNAMIC)
    module = itc.import_torch(model, torch.randn(example), dynamic=(axes,))
    inputs = []
    for length in lengths:
        shape = list(example)
        shape[0], shape[varying[-1]] = rng.randint(1, 9 if length < 30 else 2), length
        if len(varying) == 3:
            shape[2] = rng.randint(1, 17)
            shape[2:] = shape[2:] if length < 36 or length % 2 else shape[:1:-1]
        inputs.append(torch.randn(shape))
    if preset:
        itc.quantize(module, preset, inputs[5:9])
        itc.run_pipeline(module, "lower-quantization")
    with torch.no_grad():
        expected = [itc.interpret(module, x)[0] if preset else model(x).numpy() for x in inputs]
    itc.run_pipeline(module, "default-pipeline")
    return module, [x.numpy() for x in inputs], expected


def assert_agree(got, expected, preset):
    assert got.shape == expected.shape
    if preset:  # A value may round the other way.
        assert sqnr(expected, got) > 38, got.shape
    else:
        np.testing.assert_allclose(got, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.sampled(20)
@pytest.mark.parametrize(("name", "preset"), CASES)
def test_between_guard_pages(name, preset):
    module, inputs, expected = prepared(name, preset, LENGTHS)
    widths = {TARGETS[target].lanes: target for target in sorted(RUNNABLE_TARGETS)}
    for threads, target in enumerate(widths.values(), 2):
        run = Guarded(module.clone(), target, threads)
        for x, wanted in zip(inputs, expected, strict=True):
            assert_agree(run(x)[0], wanted, preset)
    if name in KERNELS and not preset:
        launches = plan_kernels(module, TARGETS["avx2"], 2).launches
        assert any(launch.name.startswith(KERNELS[name]) for launch in launches)


@needs_qemu
@pytest.mark.sampled(20)
@pytest.mark.parametrize(("name", "preset"), CASES)
def test_on_emulated_neon(name, preset, tmp_path):
    module, inputs, expected = prepared(name, preset, [*range(1, 19), 49, 131])
    fast = itc.compile(module, target="neon-dot", threads=2, cache=False)
    calls = [(fast.executable.prepare([x])[1].sizes, x) for x in inputs]
    for got, wanted in zip(run_varying_from_c(fast, calls, tmp_path), expected, strict=True):
        assert_agree(got, wanted, preset)
