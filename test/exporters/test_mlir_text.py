import re

import numpy as np
import pytest
import torch
from support.external_tools import mlir_opt, needs_mlir_opt, run_in_iree
from support.hard_cases import CASES, trained
from support.op_case import build_module
from support.op_cases import OP_CASES
from torch import nn

import itc_mlir
from itc_mlir.dialects import itc
from itc_mlir.exporters.mlir_text import export_linalg
from itc_mlir.ir.interpreter import interpret
from itc_mlir.ir.storage import load
from itc_mlir.support.errors import FormatError
from itc_mlir.support.metrics import centred_sqnr


@torch.no_grad()
def small_cnn():
    layers = [
        nn.Conv2d(3, 16, 7, stride=2, padding=3, bias=False),
        trained(nn.BatchNorm2d(16)),
        nn.ReLU(),
        nn.MaxPool2d(3, stride=2, padding=1),
        nn.Conv2d(16, 8, 3, groups=8),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 10),
    ]
    return nn.Sequential(*layers), (torch.randn(1, 3, 64, 64),)


def encoder_layer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    return layer, (torch.randn(2, 5, 16),)


def workload(name):
    from tools.workloads import WORKLOADS

    return WORKLOADS[name].model(), WORKLOADS[name].example()


def exported(module, folder):
    export_linalg(module, folder / "model.mlir")
    return folder / "model.mlir"


@needs_mlir_opt
@pytest.mark.parametrize(
    "build",
    [
        small_cnn,
        encoder_layer,
        pytest.param(lambda: workload("resnet50"), marks=pytest.mark.slow, id="resnet50"),
        pytest.param(lambda: workload("minilm"), marks=pytest.mark.slow, id="minilm"),
    ],
)
def test_a_model_runs_in_iree_and_comes_back_from_mlir_opt(build, tmp_path):
    torch.manual_seed(0)
    model, inputs = build()
    expected = model.eval()(*inputs).detach().numpy()
    module = itc_mlir.import_torch(model, inputs)
    path = exported(module, tmp_path)
    assert list(tmp_path.iterdir()) == [path]
    assert centred_sqnr(expected, run_in_iree(path, module, *inputs)[0]) > 80
    assert centred_sqnr(expected, interpret(load(mlir_opt(path)), *inputs)[0]) > 80


@pytest.mark.parametrize("name", ["fused_requantize", "scatter_sum_float32", "scan_sum_float32"])
def test_an_op_runs_in_iree(name, tmp_path):
    case, module = OP_CASES[name], OP_CASES[name].module()
    case.check(run_in_iree(exported(module, tmp_path), module, *case.inputs))


QUICK = ("constant", "where_parameter", "max_parameter", "fused", "sort_ties", "softmax_extremes")


@needs_mlir_opt
@pytest.mark.parametrize(
    "name",
    [n if n.startswith(QUICK) else pytest.param(n, marks=pytest.mark.slow) for n in OP_CASES],
)
def test_an_op_comes_back_from_mlir_opt(name, tmp_path):
    case = OP_CASES[name]
    printed = mlir_opt(exported(case.module(), tmp_path), "--mlir-print-debuginfo")
    case.check(interpret(load(printed), *case.inputs))


@needs_mlir_opt
@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_hard_case_runs_in_iree_and_comes_back_from_mlir_opt(name, tmp_path):
    model, inputs = CASES[name]()
    module, expected = itc_mlir.import_torch(model, inputs), model(*inputs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    path = exported(module, tmp_path)
    for results in (interpret(load(mlir_opt(path)), *inputs), run_in_iree(path, module, *inputs)):
        for result, tensor in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, tensor.detach(), rtol=1e-4, atol=1e-4, strict=True)


def test_the_module_stays_as_it_is_and_the_file_has_only_upstream_ops(tmp_path):
    module = OP_CASES["where_parameter"].module()
    before = module.clone()
    text = exported(module, tmp_path).read_text()
    assert module.is_structurally_equivalent(before)
    assert "itc." not in text
    assert "dense_resource<table> : tensor<150xi8>" in text


@needs_mlir_opt
def test_weights_of_any_name_stay_apart_and_a_shared_one_is_written_once(tmp_path):
    names = ["0.weight", "w", "w", "a b", "a_b", 'é"\n', ""]
    arrays = np.random.default_rng(0).standard_normal((len(names), 9)).astype(np.float32)

    def build():
        parameters = [itc.ParameterOp(n, array) for n, array in zip(names, arrays, strict=True)]
        return itc.ConcatOp([op.result for op in (*parameters, parameters[0].clone())], 0)

    path = exported(build_module(build), tmp_path)
    assert len(re.findall(': "0x', path.read_text())) == len(names)
    (result,) = interpret(load(mlir_opt(path)))
    np.testing.assert_array_equal(result, np.concatenate([*arrays, arrays[0]]))


def test_a_folder_that_does_not_exist_is_named(tmp_path):
    with pytest.raises(FormatError, match=r"cannot write .*missing"):
        exported(OP_CASES["add_rank_0"].module(), tmp_path / "missing")
