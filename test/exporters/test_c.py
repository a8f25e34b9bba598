import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.c_programs import build, needs_qemu, run_from_c
from support.op_cases import FAILING_CASES
from support.small_models import ROW, cnn, scaled, scaling
from support.targets import RUNNABLE_TARGETS

import itc_mlir as itc

EXAMPLE = Path(__file__).parents[2] / "examples/c"

TWO_MODELS = """
#include <assert.h>
#include <string.h>
#include "double.h"
#include "3-times.h"

int main(void) {
    float x[ITC_DOUBLE_INPUT_0_ELEMENTS] = {5}, y[16], z[ITC_3_TIMES_OUTPUT_0_ELEMENTS];
    itc_double_model *twice;
    itc_3_times_model *thrice;
    assert(itc_double_create(-1, &twice) == ITC_INVALID_ARGUMENT && !twice);
    assert(itc_double_create(0, 0) == ITC_INVALID_ARGUMENT);
    assert(itc_double_create(0, &twice) == ITC_OK && itc_3_times_create(4, &thrice) == ITC_OK);
    assert(itc_double_run(twice, x, y) == ITC_OK && itc_3_times_run(thrice, y, z) == ITC_OK);
    assert(z[0] == 30);
    assert(itc_double_run(twice, x, 0) == ITC_INVALID_ARGUMENT);
    assert(itc_double_run(0, x, y) == ITC_INVALID_ARGUMENT);
    assert(!strcmp(itc_double_error_message(-7), "unknown error code"));
    itc_double_destroy(twice);
    itc_3_times_destroy(thrice);
}
"""


def test_two_models_link_into_one_program(tmp_path):
    itc.compile(scaling(2.0)).save(tmp_path / "double.o")
    itc.compile(scaling(3.0)).save(tmp_path / "3-times.o")
    strict = ["cc", "-std=c99", "-pedantic", "-Wall", "-Werror", "-fsanitize=leak"]
    program = build(tmp_path, TWO_MODELS, "double.o", "3-times.o", compiler=strict)
    subprocess.run(program, check=True)


def test_shared_library(tmp_path):
    itc.compile(scaling()).save(tmp_path / "net.so")
    library, model, y = ctypes.CDLL(tmp_path / "net.so"), ctypes.c_void_p(), np.empty_like(ROW)
    assert library.itc_net_create(1, ctypes.byref(model)) == 0
    assert library.itc_net_run(model, ROW.ctypes, y.ctypes) == 0
    library.itc_net_destroy(model)
    np.testing.assert_array_equal(y, scaled())
    assert not hasattr(library, "itc_team_run")


def test_missing_linker_is_named_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(itc.UnsupportedError, match="needs no-such-cc"):
        itc.compile(scaling()).save(tmp_path / "net.so")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_cpu_check_passes_where_the_code_runs(target, tmp_path):
    (y,) = run_from_c(itc.compile(scaling(), target=target), [ROW], tmp_path)
    np.testing.assert_array_equal(y, scaled())


@needs_qemu
@pytest.mark.parametrize(
    ("target", "cpu"),
    [
        ("avx2", "Nehalem"),
        ("avx512", "Haswell"),
        ("avx2-vnni", "Haswell"),
        ("neon-dot", "cortex-a53"),
        ("neon-i8mm", "neoverse-n1"),
    ],
)
def test_older_cpu_gets_an_error_code(target, cpu, tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)exit status 2: .*this CPU lacks"):
        run_from_c(itc.compile(scaling(), target=target), [ROW], tmp_path, cpu)


def test_failed_check_has_its_message(tmp_path):
    case, message = next(iter(FAILING_CASES.values()))
    with pytest.raises(RuntimeError, match=message):
        run_from_c(itc.compile(case.module()), case.inputs, tmp_path)


def classify(folder, x, *settings):
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("resnet.*"), dirs_exist_ok=True)
    subprocess.run(
        ["make", f"ITC={sys.executable} -m itc_mlir.cli.main", *settings], cwd=folder, check=True
    )
    x.numpy().tofile(folder / "image.f32")
    return subprocess.check_output(["./classify", "image.f32"], cwd=folder, text=True)


def assert_names_the_best(printed, logits):
    _, best, _, logit, *_ = printed.replace(",", "").split()
    assert (int(best), float(logit)) == (logits.argmax(), pytest.approx(logits.max(), abs=1e-3))


def test_example_on_a_small_cnn(tmp_path):
    model, x = cnn()
    itc.save(itc.import_torch(model, (x,)), tmp_path / "cnn.mlir")
    assert_names_the_best(classify(tmp_path, x, "MODEL=cnn.mlir"), model(x).detach().numpy())


@pytest.mark.slow
def test_example_on_resnet_50(tmp_path):
    from tools.workloads import WORKLOADS

    workload = WORKLOADS["resnet50"]
    (x,) = workload.example()
    with torch.no_grad():
        assert_names_the_best(classify(tmp_path, x), workload.model()(x).numpy())
