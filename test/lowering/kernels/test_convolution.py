"""The kernels that only larger layers reach: Winograd, fused rows, and every offered tiling."""

import numpy as np
import pytest
import torch
from torch import nn

import itc_mlir as itc
from itc_mlir.compiler.backend.native import build_program
from itc_mlir.lowering.kernels import plan_kernels
from itc_mlir.lowering.kernels.choices import Choices
from itc_mlir.runtime import Executable
from itc_mlir.runtime.memory import PackedWeights
from itc_mlir.support.targets import resolve_target

TARGETS = [None, "avx2"]


class Residual(nn.Sequential):
    def forward(self, x):
        return (super().forward(x) + x).relu()


def kernels_checked_against_eager(model, x, target, threads=2, rank=0, rtol=1e-4):
    module = itc.import_torch(model.eval(), (x,))
    itc.run_pipeline(module, "default-pipeline")
    resolved = resolve_target(target)
    plan = plan_kernels(module, resolved, threads, Choices(rank=rank))
    for spec in plan.kernels:
        spec.generate().verify()
    program = build_program(plan, resolved, threads, PackedWeights())
    (got,) = Executable(program, threads)(x.numpy())
    with torch.no_grad():
        np.testing.assert_allclose(got, model(x).numpy(), rtol=rtol, atol=1e-4)
    return [step.kernel.rpartition("_")[0] for step in program.steps]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shape", "channels", "padding"),
    [((1, 64, 16, 16), 64, 1), ((2, 96, 11, 15), 70, 1), ((1, 64, 18, 21), 96, (0, 2))],
)
def test_winograd(shape, channels, padding, target):
    model = nn.Sequential(nn.Conv2d(shape[1], channels, 3, padding=padding), nn.ReLU())
    assert "winograd" in kernels_checked_against_eager(model, torch.randn(shape), target)


@pytest.mark.parametrize(("groups", "outputs", "threads"), [(3, 192, 2), (2, 140, 4)])
def test_winograd_in_groups(groups, outputs, threads):
    layer, x = (
        nn.Conv2d(64 * groups, outputs, 3, 1, 1, 1, groups),
        torch.randn(2, 64 * groups, 15, 18),
    )
    x[1, 70, 5, 6] = torch.nan
    model = Residual(layer) if outputs == 64 * groups else layer
    assert "winograd" in kernels_checked_against_eager(model, x, None, threads)


def test_winograd_keeps_nan_and_infinity_in_their_places():
    x = torch.randn(1, 64, 16, 16)
    x[0, 3, 0, 0], x[0, 9, 5, 6], x[0, 60, 12, 11] = torch.inf, torch.nan, -torch.inf
    assert "winograd" in kernels_checked_against_eager(nn.Conv2d(64, 64, 3, padding=1), x, None)


LINES = {
    "three taps": (64, 64, 3, {"padding": 1}),
    "two pieces": (40, 70, 7, {"padding": 9, "dilation": 3}),
    "three pieces, no padding": (35, 48, 11, {"dilation": 5}),
    "a long dilation": (64, 64, 8, {"dilation": 17, "bias": False}),
    "strided": (64, 128, 8, {"stride": 4, "padding": 2}),
    "strided, with an odd length": (48, 64, 15, {"stride": 2, "padding": 7}),
    "grouped": (96, 120, 32, {"groups": 3, "padding": 16}),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", LINES)
@pytest.mark.sampled(2)
def test_winograd_along_a_line(name, threads):
    *sizes, options = LINES[name]
    model = nn.Sequential(nn.LeakyReLU(), nn.Conv1d(*sizes, **options), nn.Tanh())
    x = torch.randn(2, sizes[0], 1001)
    assert kernels_checked_against_eager(model, x, None, threads).count("winograd") == 1


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30, 1e6])
@pytest.mark.parametrize("size", [3, 7])
@pytest.mark.sampled(2)
def test_an_extreme_input_reaches_only_the_outputs_that_see_it(size, value):
    model, x = nn.Conv1d(64, 64, size, padding=1), torch.randn(1, 64, 400)
    x[0, 5, 20::41] = value
    model.weight.data[:, 5, :3] = torch.tensor([1, -2, 1])
    assert "winograd" in kernels_checked_against_eager(model, x, None, rtol=1e-2)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("size", "stride", "threads"), [(3, 1, 2), (3, 2, 1), (5, 2, 3)])
@pytest.mark.sampled(2)
def test_inverted_residual_runs_by_rows(size, stride, threads, target):
    model = nn.Sequential(
        nn.Conv2d(5, 44, 1),
        nn.ReLU6(),
        nn.Conv2d(44, 44, size, stride, size // 2, groups=44),
        nn.SiLU(),
        nn.Conv2d(44, 24, 1),
    )
    kernels = kernels_checked_against_eager(model, torch.randn(1, 5, 61, 27), target, threads)
    assert "conv_depthwise_conv" in kernels


@pytest.mark.parametrize("target", TARGETS)
def test_stem_pools_its_rows_and_reads_planes_directly(target):
    model = nn.Sequential(nn.Conv2d(3, 20, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    kernels = kernels_checked_against_eager(model, torch.randn(2, 3, 45, 51), target)
    assert kernels[0] == "conv_max_pool"


@pytest.mark.parametrize("rank", range(8))
@pytest.mark.sampled(9)
def test_every_offered_tiling_is_right(rank):
    block = Residual(nn.Conv2d(80, 48, 1), nn.ReLU(), nn.Conv2d(48, 80, 3, padding=1))
    model = nn.Sequential(nn.Conv2d(8, 80, 3, 2), block, nn.Conv2d(80, 7, 1))
    kernels_checked_against_eager(model, torch.randn(1, 8, 27, 39), None, threads=3, rank=rank)


@pytest.mark.parametrize(
    "pool",
    [nn.AvgPool2d(1280, ceil_mode=True), nn.MaxPool2d((900, 2), (2000, 1), 0, 2, ceil_mode=True)],
)
def test_window_far_larger_than_the_image_costs_only_the_image(pool):
    x = torch.randn(1, 20, 7, 8)
    fast = itc.compile(pool.eval(), (x,))
    torch.testing.assert_close(fast(x), pool(x))
    assert fast.executable.program.scratch_bytes < 4 * x.nbytes


@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_convolution_between_convolutions(groups):
    up = nn.ConvTranspose2d(20, 36, (2, 3), (2, 3), groups=groups)
    model = nn.Sequential(nn.Conv2d(3, 20, 1), up, nn.Conv2d(36, 5, 3))
    kernels_checked_against_eager(model, torch.randn(2, 3, 5, 6), None)
