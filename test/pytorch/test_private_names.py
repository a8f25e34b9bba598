"""A release of PyTorch that lacks a private name costs time, and never a right result."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import itc_mlir

PRIVATE = "itc_mlir.importers.torch.private"
SCRIPT = """
import warnings, torch
{removal}
import itc_mlir as itc
model, x = torch.nn.Sequential(torch.nn.Linear(256, 256)).eval(), torch.randn(3, 256)
with warnings.catch_warnings(record=True, action="always") as caught, torch.no_grad():
    fast = itc.accelerate(model)
    for value in (1, 2):
        model[0].weight.data[5, 7] = value
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
print(*(one.message for one in caught if one.category is itc.FallbackWarning))
"""


@pytest.mark.parametrize(
    ("removal", "message"),
    [
        ("del torch._lazy_clone", "reads all the weights at each call"),
        ("del torch._C._len_torch_dispatch_stack", "the whole model: ITC cannot work with torch"),
        (f"import {PRIVATE} as p; p.name_of = lambda op: op._gone", "leaves to PyTorch.*_gone"),
    ],
)
@pytest.mark.sampled(3)
def test_a_missing_name_is_a_warning(removal, message):
    script = SCRIPT.format(removal=removal)
    assert re.search(message, subprocess.check_output([sys.executable, "-c", script], text=True))


def test_private_names_are_reached_from_one_file():
    private = re.compile(
        r"torch(\.\w+)*\._(?!check\b|_)\w+|from torch\S* import _|(?<!self)\._(schema|cdata|opname)"
    )
    users = [
        path.name
        for path in Path(itc_mlir.__file__).parent.rglob("*.py")
        for line in path.read_text("utf-8").splitlines()
        if private.search(line) and "ops.aten" not in line
    ]
    assert set(users) == {"private.py"}
