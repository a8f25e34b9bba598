"""No kernel reads or writes outside its buffers."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from support.op_cases import OP_CASES
from support.small_models import cnn, encoder
from support.targets import RUNNABLE_TARGETS

import itc_mlir as itc
from itc_mlir.ir.storage import parse
from itc_mlir.support.metrics import sqnr
from tools import random_graphs
from tools.guard_pages import GuardError, run_guarded

COPY = """
func.func @main(%x: memref<3xf32>) -> memref<1xf32> {
  %y = memref.alloc() : memref<1xf32>
  %t = memref.alloc() : memref<2xf32>
  kernel.launch @k tasks 1(%x, %y, %t) : (memref<3xf32>, memref<1xf32>, memref<2xf32>)
  func.return %y : memref<1xf32>
}
func.func private @k(%task: index, %x: memref<3xf32>, %y: memref<1xf32>, %t: memref<2xf32>) {
  %from = arith.constant FROM : index
  %to = arith.constant TO : index
  %value = memref.load %x[%from] : memref<3xf32>
  memref.store %value, %y[%task] : memref<1xf32>
  memref.store %value, %t[%to] : memref<2xf32>
  func.return
}
"""


def copy(source, destination):
    module = parse(COPY.replace("FROM", str(source)).replace("TO", str(destination)))
    return run_guarded(module, [np.float32([5, 6, 7])])


def test_guards_catch_one_element_too_far():
    assert copy(2, 1) == (7,)
    for source, destination in [(3, 0), (-1, 0), (0, 2), (0, -1)]:
        with pytest.raises(GuardError, match="SIGSEGV"):
            copy(source, destination)


def test_random_graphs():
    assert random_graphs.failures(range(10)) + random_graphs.failures(range(10, 20)) == []


@pytest.mark.parametrize("target", sorted({RUNNABLE_TARGETS[0], RUNNABLE_TARGETS[-1]}))
@pytest.mark.parametrize(
    ("build", "preset"), [(cnn, "w8a8"), (encoder, "w8a8"), (encoder, "w4a8-dynamic")]
)
@pytest.mark.sampled(3)
def test_integer_kernels(build, preset, target):
    model, x = build()
    module = itc.import_torch(model, (x,))
    itc.quantize(module, preset, [x])
    itc.run_pipeline(module, "default-pipeline")
    (expected,) = itc.interpret(module, x)
    assert sqnr(expected, run_guarded(module, [x.numpy()], target)[0]) > 60


@pytest.mark.slow
@pytest.mark.parametrize("name", OP_CASES)
def test_every_op(name):
    """The pass verifies its result, so every op that is generated must also be legal."""
    case = OP_CASES[name]
    module = case.module()
    itc.run_pipeline(module, "convert-to-kernels")
    case.check(run_guarded(module, case.inputs))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="atheris is missing")
def test_fuzzers_find_nothing_at_once(pytestconfig):
    from tools.fuzz.readers import READERS

    for reader in READERS:
        # A child inherits this process's peak memory, which the fuzzer would take for its own.
        command = [sys.executable, "-m", "tools.fuzz", reader, "--seconds", "5", "-rss_limit_mb=0"]
        subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
