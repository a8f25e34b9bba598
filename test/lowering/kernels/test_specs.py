"""A spec holds all that decides a kernel's code, and nothing else."""

import pickle

import numpy as np
import pytest
import torch
from support.field_cases import Net
from torch import nn

import itc_mlir as itc
from itc_mlir.dialects.types import F32
from itc_mlir.lowering.kernels import plan_kernels
from itc_mlir.lowering.kernels.builder import View
from itc_mlir.lowering.kernels.spec import KernelSpec
from itc_mlir.support.sizes import Axes
from itc_mlir.support.targets import TARGETS


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def plan_of(model, shape=(4, 32), target="avx2"):
    module = itc.import_torch(model.eval(), (torch.randn(shape),))
    itc.run_pipeline(module, "default-pipeline")
    return plan_kernels(module, TARGETS[target], 2)


def test_repeated_layers_share_one_kernel_and_keep_their_own_weights():
    plan = plan_of(nn.Sequential(*(m for _ in range(5) for m in (nn.Linear(32, 32), nn.ReLU()))))
    assert (len(plan.launches), len(plan.kernels), len(plan.constants)) == (5, 1, 10)


def test_other_weights_give_the_same_spec_and_other_targets_do_not():
    first, second = (plan_of(nn.Linear(32, 8)).kernels for _ in range(2))
    assert first == second
    assert first != plan_of(nn.Linear(32, 8), target="neon").kernels
    assert first != plan_of(nn.Linear(32, 8), shape=(5, 32)).kernels


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: x * 0.0, lambda x: x * -0.0),
        (lambda x: x.clamp(max=1.0000001), lambda x: x.clamp(max=1.0000002)),
        (lambda x: x < 1, lambda x: x <= 1),
        (lambda x: x.sin() - x, lambda x: x - x.sin()),
        (lambda x: x.sum(0), lambda x: x.amax(0)),
        (lambda x: nn.functional.layer_norm(x, [32]), lambda x: torch.layer_norm(x, [32], eps=0.1)),
    ],
)
def test_ops_that_differ_in_a_detail_get_different_specs(first, second):
    assert plan_of(Function(first)).kernels != plan_of(Function(second)).kernels


def test_a_spec_gives_the_same_kernel_after_a_trip_to_a_worker():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), Function(lambda x: x.cumsum(1).amax(2)))
    for spec in plan_of(model, (1, 3, 6, 6)).kernels:
        arrived = pickle.loads(pickle.dumps(spec))
        assert arrived == spec
        assert arrived.generate().is_structurally_equivalent(spec.generate())


def nothing(k, *arguments):
    pass


def test_a_generator_is_given_nothing_that_the_spec_cannot_hold():
    with pytest.raises(TypeError, match="ndarray"):
        KernelSpec.of(nothing, TARGETS["avx2"], (1,), 1, Axes(), [np.zeros(3)])


def test_two_views_of_one_buffer_are_not_views_of_two():
    a, b = View.allocate([8], F32), View.allocate([8], F32)
    (same, one), (other, two) = (
        KernelSpec.of(nothing, TARGETS["avx2"], (1,), 1, Axes(), views)
        for views in ([a, a], [a, b])
    )
    assert same != other
    assert (one, two) == ([a.buffer], [a.buffer, b.buffer])


@pytest.mark.parametrize("target", ["avx2", "avx512-vnni"])
def test_quantized_layers_share_a_kernel_whatever_their_scales(target):
    def kernels(blocks):
        torch.manual_seed(0)
        steps = (
            Net(lambda m, x: (x + m.layer(x)).relu(), layer=nn.Conv2d(32, 32, 1))
            for _ in range(blocks)
        )
        model = nn.Sequential(*steps)
        module = itc.import_torch(model.eval(), (x := torch.randn(1, 32, 8, 8),))
        itc.quantize(module, "w8a8", [(x,)])
        itc.run_pipeline(module, "default-pipeline")
        return len(plan_kernels(module, TARGETS[target], 2).kernels)

    assert kernels(8) == kernels(4)
