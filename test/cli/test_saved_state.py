"""The commands start a saved model from its saved state."""

import numpy as np
import pytest
import torch

import itc_mlir as itc
from itc_mlir.cli.main import main


class RunningSum(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(x).clone()


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fast = itc.compile(RunningSum().eval(), (torch.ones(4),))
    fast(torch.full((4,), 10.0))
    fast.save("sum.itc")
    np.save("x.npy", np.arange(4, dtype=np.float32))


def test_run_gives_only_the_models_own_results():
    assert main(["run", "sum.itc", "-i", "x.npy", "-o", "y.npy"]) == 0
    np.testing.assert_array_equal(np.load("y.npy"), [10, 11, 12, 13])


def test_made_up_inputs_leave_the_state_alone():
    assert main(["run", "sum.itc", "-o", "y.npy"]) == 0
    made_up = np.random.default_rng(0).standard_normal(4)
    np.testing.assert_allclose(np.load("y.npy"), 10 + made_up, rtol=1e-6)


def test_bench_takes_only_the_models_own_inputs(capsys):
    assert main(["bench", "sum.itc", "-i", "x.npy", "--seconds", "0.01"]) == 0
    assert main(["bench", "sum.itc", "-i", "x.npy", "-i", "x.npy"]) == 1
    assert "takes 1 inputs, not 2" in capsys.readouterr().err
