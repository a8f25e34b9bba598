"""Inputs that lie across the vector loop are transposed in tiles."""

import numpy as np
import pytest
import torch
from support.hard_cases import Net
from support.targets import RUNNABLE_TARGETS

import itc_mlir as itc
from tools.guard_pages import Guarded


def mixed(_, x, y):
    return (x.mT * y + y[..., :1]).contiguous(), x.int().permute(2, 0, 1).contiguous(), x.mT > y


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("varies", [False, True])
def test_any_sizes(varies, target):
    def inputs(rows, columns):
        return 9 * torch.randn(3, rows, columns), torch.randn(3, columns, rows)

    module = itc.import_torch(Net(mixed).eval(), inputs(67, 133), dynamic=varies)
    itc.run_pipeline(module, "default-pipeline")
    native = Guarded(module, target=target)
    for sizes in [(67, 133), *[(2, 2), (64, 32), (129, 7), (9, 65)] * varies]:
        call = inputs(*sizes)
        for got, expected in zip(
            native(*(x.numpy() for x in call)), mixed(None, *call), strict=True
        ):
            np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)
