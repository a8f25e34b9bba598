"""Quantized machine code is checked against the interpreter."""

import pytest
import torch
from support.language_models import tiny_model
from torch import nn
from xdsl.rewriter import Rewriter

import itc_mlir as itc
from itc_mlir.compiler import rounding_check, stages
from itc_mlir.dialects import itc as ops
from itc_mlir.support.metrics import sqnr


def network(depth, width=64):
    torch.manual_seed(0)
    layers = [
        m for _ in range(depth) for m in (nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())
    ]
    return nn.Sequential(*layers).eval(), torch.randn(64, width)


@pytest.fixture
def wrong_kernels(monkeypatch):
    """The final code, though not calibration's, computes GELU as SiLU."""
    real = stages.compile_native

    def miscompiled(module, **options):
        for op in [op for op in module.walk() if isinstance(op, ops.GeluOp)]:
            Rewriter.replace_op(op, ops.SiluOp(op.input))
        return real(module, **options)

    monkeypatch.setattr(stages, "compile_native", miscompiled)


@pytest.mark.parametrize("preset", ["w8a8", "w8a8-dynamic", "w4a8", "bf16"])
def test_a_wrong_kernel_is_found(wrong_kernels, preset):
    model, x = network(3)
    with pytest.raises(itc.MismatchError, match="differs from the interpreter's: the SQNR is"):
        itc.compile(model, (x,), quantize=preset, calibration=x)


def test_a_language_models_steps_are_checked(wrong_kernels):
    model = tiny_model("llama", num_hidden_layers=1, hidden_act="gelu")
    with pytest.raises(itc.MismatchError, match="differs from the interpreter's"):
        itc.compile_llm(model, quantize="w8a8-dynamic")


def test_a_module_is_checked_on_made_up_inputs_unless_verify_is_off(wrong_kernels):
    model, x = network(2)
    module = itc.import_torch(model, (x,))
    with pytest.raises(itc.MismatchError):
        itc.compile(module, quantize="w8a8-dynamic")
    itc.compile(module, quantize="w8a8-dynamic", verify=False)
    itc.quantize(module, "w8a8", x)
    with pytest.raises(itc.MismatchError):
        itc.compile(module)
    itc.compile(module, verify=False)


def test_flips_in_a_deep_network_are_allowed(monkeypatch):
    runs, real = [], rounding_check.interpret
    monkeypatch.setattr(
        rounding_check, "interpret", lambda *a, **k: runs.append(real(*a, **k)) or runs[-1]
    )
    model, x = network(24, 256)
    fast = itc.compile(model, (x,), quantize="w8a8", calibration=x)
    assert sqnr(runs[0][0], fast(x)) < 60
