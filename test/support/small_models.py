"""Models that compile at once, for tests of what is around the kernels."""

import subprocess
import sys
import textwrap

import numpy as np
import torch
from torch import nn

from itc_mlir.ir.storage import parse

ROW = np.arange(-8, 8, dtype=np.float32).reshape(2, 8)


def scaling(factor=3.0):
    """A module that multiplies `ROW` by a constant."""
    row = "tensor<2x8xf32>"
    return parse(f"""
        func.func @main(%x: {row}) -> {row} {{
          %factor = itc.constant dense<{[factor] * 7 + [0.0]}> : tensor<8xf32>
          %y = itc.mul %x, %factor : ({row}, tensor<8xf32>) -> {row}
          func.return %y : {row}
        }}""")


def scaled(factor=3.0):
    return ROW * np.float32([factor] * 7 + [0])


def cnn(size=24):
    """A network with several steps that are worth dividing among threads, and its input."""
    torch.manual_seed(0)
    layers = [
        *(nn.Conv2d(3, 24, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(24, 24, 3, groups=24), nn.ReLU6(), nn.Conv2d(24, 40, 1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 10)),
    ]
    return nn.Sequential(*layers).eval(), torch.randn(1, 3, size, size)


def encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(24, 2, 40, activation="gelu", batch_first=True)
    return layer.eval(), torch.randn(1, 7, 24)


def python(script, *arguments, prefix=()):
    """Run a script in a process of its own, and give what it prints."""
    command = [*prefix, sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return run.stdout
