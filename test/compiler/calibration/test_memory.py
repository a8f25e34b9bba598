import re
import tracemalloc
from pathlib import Path

import pytest
import torch
from support.quantization import float_module
from torch import nn

import itc_mlir as itc
from itc_mlir.compiler.calibration import float_program

MIB = 1 << 20


def added_peak(work):
    """In resident bytes, which include what native code maps."""

    def peak():
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        pytest.skip("this system cannot reset a process's peak memory")
    before = peak()
    work()
    return peak() - before


def test_memory_does_not_grow_with_the_samples():
    held = []

    def samples():
        for number in range(200):
            if number == 1:  # The code has been generated.
                tracemalloc.start()
            held.append(tracemalloc.get_traced_memory()[0])
            yield torch.randn(2, 3, 12, 12)

    try:
        itc.calibrate(float_module("cnn"), samples())
    finally:
        tracemalloc.stop()
    assert max(held[100:]) < max(held[:100]) + 100_000


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        heads = self.before(x).view(1, -1, 2, 8).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.after(mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("preset", ["w8a8", "w8a8-dynamic"])
def test_memory_does_not_grow_with_the_square_of_the_tokens(preset):
    """One matrix of scores would take 490 MiB."""
    x = torch.randn(1, 8000, 16)
    module, data = itc.import_torch(Attention().eval(), (x,)), [x] if preset == "w8a8" else None
    assert (
        added_peak(lambda: itc.compile(module, (x,), quantize=preset, calibration=data)) < 250 * MIB
    )


def test_memory_does_not_grow_with_the_depth(monkeypatch):
    """The inputs of all layers would take 320 MiB."""
    monkeypatch.setattr(float_program, "STAGE_BYTES", 32 * MIB)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(20)))
    x = torch.randn(1 << 18, 16)
    module = itc.import_torch(model.eval(), (x,))
    assert added_peak(lambda: itc.calibrate(module, x)) < 200 * MIB
