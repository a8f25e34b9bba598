"""Which results take over a buffer, and which must not."""

import pytest
import torch
from support.hard_cases import Net
from support.paths import assert_matches_eager
from torch import nn

import itc_mlir as itc
from itc_mlir.compiler.backend.native import compile_native

SHAPE = (1, 32, 8, 8)


def layers():
    torch.manual_seed(0)
    return {name: nn.Conv2d(32, 32, 1) for name in "abc"} | {
        "wide": nn.Conv2d(32, 32, 5, padding=2)
    }


def last_reader(m, x):
    skip = m.a(x)
    return m.c(m.b(x) + skip).mean((2, 3))


def read_by_the_window(m, x):
    skip = m.a(x)
    return m.c(m.wide(skip) + skip)


def read_later(m, x):
    skip = m.a(x)
    return m.c(m.b(x) + skip) * skip


def seen_through_a_view(m, x):
    skip = m.a(x)
    corner = skip[..., :2, :2]
    return m.c(m.b(x) + skip), corner.exp()


def an_input(m, x):
    return m.b(m.a(x)) + x, x * 2


@pytest.mark.parametrize(
    "forward", [last_reader, read_by_the_window, read_later, seen_through_a_view, an_input]
)
def test_residual_is_not_lost(forward):
    x = torch.randn(SHAPE)
    before = x.clone()
    assert_matches_eager("native", Net(forward, **layers()).eval(), (x,))
    assert torch.equal(x, before)


def test_arena_does_not_grow_with_depth():
    def arena_bytes(depth):
        def forward(m, x):
            for _ in range(depth):
                x = m.b(m.a(x).relu()) + x
            return x

        module = itc.import_torch(Net(forward, **layers()).eval(), (torch.randn(SHAPE),))
        itc.run_pipeline(module, "default-pipeline")
        return compile_native(module).program.arena_bytes

    assert arena_bytes(8) == arena_bytes(2) <= 3 * 4 * torch.Size(SHAPE).numel()
