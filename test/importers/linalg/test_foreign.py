"""Functions in the style of other front ends are right, or are refused with their place."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from support.external_tools import mlir_opt, needs_mlir_opt
from support.graphs import op_counts
from torch import nn

import itc_mlir as itc
from tools.random_linalg.__main__ import faults

CASES = Path(__file__).with_name("foreign.mlir")
F32 = np.float32
X = np.arange(6, dtype=F32).reshape(2, 3)
I4 = ml_dtypes.int4

RESULTS = {
    "low_bits": ([np.int8([7, 8, 15, 16])], np.int8([7, -8, -1, 0])),
    "overlap_add": ([np.ones((3, 4), F32), np.zeros(8, F32)], F32([1, 1, 2, 2, 2, 2, 1, 1])),
    "hidden_size": ([np.ones(5, F32)], np.int64([5])),
    "unnamed_sizes": ([X, 2 * X], 3 * X),
    "scalars": ([X[1], 0.5, 2], F32(2.5)),
    "computed_pad": ([X[1]], F32([9, 9, 9, 3, 4, 5, 9])),
    "pad_from_data": ([X[1], 2], F32([0, 0, 3, 4, 5, 0])),
    "globals": ([X[1]], F32([3, 8, 15])),
    "elementwise": ([X, X[0]], X * X[0] + 1 / (X + 1)),
    "unsigned_product": ([np.int8([[-1, 2]]), np.int8([[-2], [3]])], np.int32([[255 * 254 + 6]])),
    "nibbles": ([np.array([7, -8, 3], I4)], np.array([-2, 0, 6], I4)),
    "checked": ([X[1], 1, 2], np.int32(2)),
    "reversed": ([X[1]], F32([5, 4, 3])),
    "exponent": ([32768.0], F32(15)),
    "hashed_size": ([np.ones(5000, F32)], np.int32(5000 * 1000003 - 2**32)),
    "first_four_or_all": ([X[1]], X[1]),
    "counting": ([5], np.int8(10)),
    "halves": ([np.arange(6, dtype=F32)], F32([1, 5, 9])),
}


def runners(name):
    module = itc.load(CASES, entry=name)
    return itc.compile(module), lambda *inputs: itc.interpret(module, *inputs)[0]


@pytest.mark.parametrize("name", RESULTS)
def test_a_function_gives_its_result(name):
    inputs, expected = RESULTS[name]
    for run in runners(name):
        np.testing.assert_array_equal(run(*inputs), expected, strict=True)


@pytest.mark.parametrize(
    ("name", "inputs", "error", "message"),
    [
        ("unnamed_sizes", [X, X[:1]], itc.InputError, "axis 0 of input 1 must be 2, not 1"),
        ("halves", [X[0]], itc.InputError, "in steps of 2"),
        ("pad_from_data", [X[1], 4], itc.ExecutionError, "its widths do not give"),
        ("checked", [X[1], 3, 2], itc.ExecutionError, r"foreign.mlir:\d+: an index is out of"),
        ("checked", [X[1], 1, 0], itc.ExecutionError, "divided by zero"),
        ("checked", [X[1], 1, -1], itc.ExecutionError, "the divisor is negative"),
        ("scalars", [X[1], 0.5, 1.5], itc.InputError, "input 2 must be"),
    ],
)
def test_a_bad_call_is_refused(name, inputs, error, message):
    for run in runners(name):
        with pytest.raises(error, match=message):
            run(*inputs)


@pytest.mark.parametrize(
    ("type_", "body", "message"),
    [
        ("tensor<2xi3>", "%y = arith.addi %x, %x : !t", "no array can hold"),
        ("tensor<2xi128>", "%y = arith.addi %x, %x : !t", "i128> is not supported"),
        ("tensor<*xf32>", "%y = tensor.cast %x : !t to !t", "is not supported"),
        ("i32", "%y = math.ipowi %x, %x : !t", "math.ipowi at <string>:3"),
        ("i32", "%y = func.call @f(%x) : (!t) -> !t", "func.call at <string>:3"),
    ],
)
def test_what_has_no_code_is_refused_by_name(type_, body, message):
    module = itc.parse(f"!t = {type_}\nfunc.func @f(%x: !t) -> !t {{\n{body}\nreturn %y : !t }}")
    with pytest.raises(itc.UnsupportedError, match=message):
        itc.compile(module)


def test_the_entry_must_be_clear():
    with pytest.raises(itc.FormatError, match=r"choose among @low_bits, .* with --entry"):
        itc.compile(itc.load(CASES))
    with pytest.raises(itc.InputError, match="no function @absent: it has @low_bits"):
        itc.load(CASES, entry="absent")


@needs_mlir_opt
@pytest.mark.sampled(8)
@pytest.mark.parametrize("first", range(0, 400, 25))
def test_random_functions_agree_with_mlir_runner(first):
    assert not [*faults(range(first, first + 25))]


@needs_mlir_opt
def test_a_dynamic_export_comes_back_with_its_kernels(tmp_path):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True).eval()
    module = itc.import_torch(model, (torch.randn(2, 5, 16),), dynamic=True)
    itc.export(module, path := tmp_path / "model.mlir")
    back = itc.load(mlir_opt(path, "--canonicalize", "--cse", "--linalg-generalize-named-ops"))
    fast = itc.compile(back)
    assert [*fast.executable.program.axes.example.values()] == [2, 5]
    for x in (torch.randn(*sizes, 16) for sizes in [(1, 1), (2, 5), (3, 40)]):
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)
    for one in (module, back):
        itc.run_pipeline(one, "raise-linalg,default-pipeline")
    assert all(op_counts(back)[op] == op_counts(module)[op] for op in ("attention", "linear"))


def test_xdsl_opt_reads_a_saved_module_and_an_export(tmp_path):
    layers = nn.Conv2d(4, 4, 3, groups=4), nn.ReLU(), nn.AvgPool2d(2), nn.Linear(3, 16)
    module = itc.import_torch(
        nn.Sequential(*layers).eval(), (torch.randn(2, 4, 8, 8),), dynamic=True
    )
    itc.save(module, tmp_path / "saved.mlir")
    itc.export(module, tmp_path / "export.mlir")

    def xdsl_opt(name, *flags):
        command = [Path(sys.executable).with_name("xdsl-opt"), tmp_path / name, *flags]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr[-2000:]
        return run.stdout

    assert "itc.fused" in xdsl_opt("saved.mlir", "-p", "itc-cse,fuse-epilogues")
    assert "linalg.depthwise_conv_2d" in xdsl_opt("export.mlir")
