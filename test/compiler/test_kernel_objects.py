"""Each kernel's object code is built once, by whichever process is free."""

import os
import re
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import itc_mlir as itc
from itc_mlir.compiler.backend import objects, workers
from itc_mlir.compiler.backend.native import compile_native
from itc_mlir.support.cache import cache_folder

needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


@pytest.fixture
def built(monkeypatch):
    made, real = [], objects._build
    monkeypatch.setattr(objects, "_build", lambda *a: made.append(a) or real(*a))
    monkeypatch.setattr(workers, "_feeders", [])
    return made


def check(*widths, **options):
    model, x = nn.Sequential(*map(nn.Linear, widths, widths[1:])).eval(), torch.randn(3, widths[0])
    (got,) = compile_native(itc.import_torch(model, (x,)), **options)(x.numpy())
    np.testing.assert_allclose(got, model(x).detach(), atol=1e-5)


def test_another_model_builds_only_the_kernels_that_are_new(built):
    check(8, 8, 8, 16)
    assert len(built) == 2
    check(8, 16, 4)
    assert len(built) == 3


def test_without_the_cache_nothing_is_read_or_written(built):
    check(8, 4, cache=False)
    assert not list(cache_folder().rglob("*.kernel"))
    check(8, 4)
    check(8, 4, cache=False)
    assert len(built) == 3


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[:-9], lambda d: d[:99] + d[100:]])
def test_a_damaged_object_is_built_again(built, damage):
    check(8, 4)
    (path,) = cache_folder().rglob("*.kernel")
    path.write_bytes(damage(path.read_bytes()))
    check(8, 4)
    check(8, 4)
    assert len(built) == 2


def from_a_worker(call):
    """Offer the call and its neighbours until a worker, which may be starting, takes it."""
    for _ in range(600):
        workers.start_workers(1)
        with workers.shared([partial(time.sleep, 0.1), os.getpid, call]) as results:
            _, process, result = results
        if process != os.getpid():
            return result
    pytest.fail("no worker took a job")


@needs_two_cpus
def test_the_caller_makes_the_call_that_a_worker_dies_of():
    assert from_a_worker(partial(str, 5)) == "5"
    dies_elsewhere = partial(
        eval, f"(os := __import__('os')).getpid() == {os.getpid()} or os.abort()"
    )
    with workers.shared([partial(time.sleep, 0.5), dies_elsewhere]) as results:
        assert list(results) == [None, True]


SCRIPT = """
import torch, itc_mlir as itc
from itc_mlir.compiler.backend import workers
print("started")
widths = range(8, 24)
model, x = torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:])).eval(), torch.randn(3, 8)
itc.compile(model, (x,))
print(len(workers._feeders))
"""


@needs_two_cpus
def test_a_script_without_a_main_guard_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.stdout == "started\n1\n"
    assert all(re.fullmatch(r"itc: [\w ]+\.\.\.", line) for line in done.stderr.splitlines())
