"""`cache` and `threads` reach everything that builds machine code."""

import numpy as np
import pytest
import torch
from torch import nn

import itc_mlir as itc
from itc_mlir.cli.main import main
from itc_mlir.compiler.calibration import float_program
from itc_mlir.support import cache

DATA = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))
EXAMPLE = (DATA[:4],)


def command(model, line):
    itc.save(itc.import_torch(model, EXAMPLE), "model.mlir")
    np.save("data.npy", DATA.numpy())
    options = "model.mlir --quantize w8a8 --calibration data.npy --no-cache --threads 1"
    assert main([*line.split(), *options.split()]) == 0


OPTIONS = {"cache": False, "threads": 1}
USES = {
    "compile": lambda m: itc.compile(m, EXAMPLE, None, "w8a8", DATA, **OPTIONS),
    "search": lambda m: itc.compile(m, EXAMPLE, None, "w8a8", DATA, search=True, **OPTIONS),
    "calibrate": lambda m: itc.calibrate(itc.import_torch(m, EXAMPLE), DATA, **OPTIONS),
    "quantize": lambda m: itc.quantize(itc.import_torch(m, EXAMPLE), "w8a8", DATA, **OPTIONS),
    "compare": lambda m: itc.compare(m, EXAMPLE, None, "w8a8", DATA, threads=1),
    "tune": lambda m: itc.tune(
        m, EXAMPLE, None, "w8a8", DATA, min_sqnr=5, max_iterations=1, threads=1
    ),
    "itc run": lambda m: command(m, "run"),
    "itc run --interpret": lambda m: command(m, "run --interpret"),
}


@pytest.mark.parametrize("use", USES)
def test_calibration_keeps_to_the_threads_and_off_the_cache(use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ITC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache.Shelf, "read", lambda *_: pytest.fail("the cache was read"))
    loaded, real = [], float_program.Executable
    monkeypatch.setattr(
        float_program, "Executable", lambda *a: loaded.append(real(*a)) or loaded[-1]
    )
    USES[use](nn.Linear(32, 32).eval())
    assert not (tmp_path / "cache").exists()
    assert {(one.program.threads, one.threads) for one in loaded} == {(1, 1)}
