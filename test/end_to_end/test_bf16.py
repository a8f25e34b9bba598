"""The preset bf16: the same numbers on every path, whether or not the CPU has its instruction."""

import zlib

import numpy as np
import pytest
import torch
from support.onnx_files import exported, run_onnx
from support.targets import RUNNABLE_TARGETS
from torch import nn

import itc_mlir as itc
from itc_mlir.runtime import load
from itc_mlir.support.metrics import sqnr

LAYERS = {
    "linear": (lambda: nn.Linear(40, 19), (7, 40)),
    "odd linear": (lambda: nn.Linear(33, 8, bias=False), (2, 3, 33)),
    "stem": (lambda: nn.Conv2d(3, 20, 3, 2, 1), (2, 3, 9, 11)),
    "conv": (lambda: nn.Conv2d(6, 18, 3, padding=1), (1, 6, 12, 10)),
    "winograd": (lambda: nn.Conv2d(64, 64, 3, padding=1), (1, 64, 28, 28)),
    "one input": (lambda: nn.Linear(1, 3), (4, 1)),
    "odd groups": (lambda: nn.Conv1d(6, 8, 2, groups=2, dilation=2), (1, 6, 20)),
}


def rounded(x):
    return x.bfloat16().float()


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_layer_is_eager_on_rounded_operands(name, tmp_path):
    torch.manual_seed(0)
    layer, x = LAYERS[name][0]().eval(), torch.randn(LAYERS[name][1])
    x.view(-1)[x.shape[-1]] = torch.nan  # It must reach only what it reaches in eager.
    itc.quantize(module := itc.import_torch(layer, x), "bf16")
    layer.weight.copy_(rounded(layer.weight))
    itc.save(module, tmp_path / "m.mlir")
    itc.run_pipeline(lowered := itc.load(tmp_path / "m.mlir"), "convert-itc-to-linalg")
    targets = RUNNABLE_TARGETS[0], RUNNABLE_TARGETS[-1]
    results = [itc.compile(module, target=target)(x.numpy()) for target in targets]
    results += [itc.interpret(one, x)[0] for one in (module, lowered)]
    for got in (*results, *run_onnx(exported(module, tmp_path), x)):
        np.testing.assert_allclose(got, layer(rounded(x)), rtol=5e-5, atol=5e-5)


def blocks():
    torch.manual_seed(0)
    layers = [nn.Conv2d(8, 32, 1), nn.ReLU6(), nn.Conv2d(32, 32, 3, padding=1, groups=32)]
    layers += [nn.Conv2d(32, 8, 1), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(128, 256)]
    return nn.Sequential(*layers).eval(), torch.randn(1, 8, 16, 16)


def test_it_needs_no_data_reports_its_sqnr_and_halves_the_weights(tmp_path):
    model, x = blocks()
    for _ in ("cold", "warm"):
        fast = itc.compile(model, x, quantize="bf16")
        assert 40 < fast.quantization.sqnr < 70
        assert (fast.quantization.integer_share, round(fast.quantization.bf16_share, 1)) == (0, 0.7)
    other = torch.randn(3, 8, 20, 12)
    assert sqnr(model(other).detach(), fast(other)) > 40
    fast.save(tmp_path / "m.itc")
    assert np.array_equal(load(tmp_path / "m.itc")(x.numpy()), fast(x))
    plain = itc.compile(model, x).executable.program
    assert plain.target.name != "avx512-bf16"
    assert fast.executable.program.target.name == RUNNABLE_TARGETS[0]


def test_the_instruction_is_used_where_there_is_one():
    module = itc.import_torch(*blocks())
    itc.quantize(module, "bf16")
    for target, name in {"avx512-bf16": b"dpbf16ps", "neon-i8mm": b"bfdot"}.items():
        assert name in zlib.decompress(
            itc.compile(module, target=target).executable.program.llvm_ir
        )


def test_a_recipe_mixes_it_with_integers_and_compare_sees_each_layer():
    model, x = blocks()
    recipe = itc.Recipe("w8a8", [{"op": "linear", "bf16": True}])
    report = itc.compile(model, x, quantize=recipe, calibration=[x]).quantization
    assert report.integer_share + report.bf16_share == pytest.approx(1)
    assert report.bf16_share > 0
    assert 40 < itc.compare(model, x, quantize="bf16").sqnr < 70
