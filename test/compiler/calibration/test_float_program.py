import numpy as np
import pytest
import torch
from support.quantization import batches, float_module
from torch import nn

import itc_mlir as itc
from itc_mlir.compiler.calibration import float_program
from itc_mlir.compiler.calibration.entry import simplified
from itc_mlir.compiler.calibration.float_program import FloatProgram, Tap
from itc_mlir.transforms.quantization.layers import find_layers


@pytest.mark.parametrize("stage_bytes", [1, 1 << 30], ids=["staged", "whole"])
def test_taps_and_results_are_the_interpreters(stage_bytes, monkeypatch):
    monkeypatch.setattr(float_program, "STAGE_BYTES", stage_bytes)
    module, seen, tapped = simplified(float_module("cnn")), {}, {}
    before, program = str(module), FloatProgram(module)
    for sample in batches("cnn", 2):
        sample = [tensor.numpy() for tensor in sample]
        expected = itc.interpret(module, *sample, observe=seen.__setitem__)
        np.testing.assert_allclose(program(*sample, observe=tapped.update), expected, atol=1e-4)
        assert set(tapped) == {Tap.of(op) for layer in find_layers(module) for op in layer.ops}
        for (value, is_image), array in tapped.items():
            channels_last = np.moveaxis(seen[value], 1, -1) if is_image else seen[value]
            np.testing.assert_allclose(array, channels_last, atol=1e-4)
    assert str(module) == before


class EarlyResults(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.first(x)
        return x, hidden, hidden.t(), self.second(hidden.relu()) + x, torch.ones(2)


def test_results_come_from_any_stage(monkeypatch):
    monkeypatch.setattr(float_program, "STAGE_BYTES", 1)
    model, x = EarlyResults().eval().requires_grad_(False), torch.randn(3, 4)
    results = FloatProgram(simplified(itc.import_torch(model, (x,))))(x.numpy())
    torch.testing.assert_close(tuple(map(torch.from_numpy, results)), model(x))
