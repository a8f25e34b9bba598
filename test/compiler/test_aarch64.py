"""Cross-compiled code, linked into a C program and run under qemu."""

import zlib

import numpy as np
import pytest
import torch
from support.c_programs import needs_qemu, run_from_c
from support.op_cases import OP_CASES
from support.small_models import cnn, encoder

import itc_mlir as itc
from itc_mlir.runtime.artifact import read_artifact
from itc_mlir.support.metrics import sqnr

pytestmark = needs_qemu

CPUS = {"neon": "cortex-a53", "neon-dot": "neoverse-n1", "neon-i8mm": "max"}


@pytest.mark.parametrize("build", [cnn, encoder])
def test_fp32(build, tmp_path):
    model, x = build()
    fast = itc.compile(model, (x,), target="neon", threads=2)
    (got,) = run_from_c(fast, [x.numpy()], tmp_path, CPUS["neon"])
    with torch.no_grad():
        np.testing.assert_allclose(got, model(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "preset", "target"),
    [
        (cnn, "w8a8", "neon"),
        (cnn, "w8a8", "neon-dot"),
        (encoder, "w8a8", "neon-dot"),
        (encoder, "w4a8-dynamic", "neon-dot"),
    ],
)
@pytest.mark.sampled(2)
def test_integers(build, preset, target, tmp_path):
    model, x = build()
    module = itc.import_torch(model, (x,))
    itc.quantize(module, preset, [x])
    fast = itc.compile(module, target=target, threads=2)
    assert (b"neon.sdot" in zlib.decompress(fast.executable.program.llvm_ir)) == ("dot" in target)
    (got,) = run_from_c(fast, [x.numpy()], tmp_path, CPUS[target])
    assert sqnr(itc.interpret(module, x)[0], got) > 60


@pytest.mark.parametrize("build", [cnn, encoder])
@pytest.mark.parametrize(("preset", "instruction"), [("w8a8", b"smmla"), ("bf16", b"bfdot")])
@pytest.mark.sampled(2)
def test_matrix_instructions(build, preset, instruction, tmp_path):
    model, x = build()
    module = itc.import_torch(model, (x,))
    itc.quantize(module, preset, [x])
    fast = itc.compile(module, target="neon-i8mm", threads=2)
    assert instruction in zlib.decompress(fast.executable.program.llvm_ir)
    (got,) = run_from_c(fast, [x.numpy()], tmp_path, CPUS["neon-i8mm"])
    assert sqnr(itc.interpret(module, x)[0], got) > 60


def test_code_for_another_cpu_saves_but_does_not_run(tmp_path):
    model, x = cnn(8)
    fast = itc.compile(model, (x,), quantize="w8a8", calibration=[x], target="neon-dot")
    assert fast.quantization.sqnr > 20
    with pytest.raises(itc.UnsupportedError, match="lacks aarch64"):
        fast(x)
    fast.save(tmp_path / "m.itc")
    (saved,) = read_artifact(tmp_path / "m.itc", target="neon-dot").executables.values()
    assert saved.program.code == fast.executable.program.code


@pytest.mark.slow
@pytest.mark.parametrize("name", OP_CASES)
def test_every_op(name, tmp_path):
    case = OP_CASES[name]
    fast = itc.compile(case.module(), target="neon-dot", threads=2, cache=False)
    case.check(run_from_c(fast, case.inputs, tmp_path))
