"""What ITC lowers, it raises again: with the same numbers, and to the ops that have kernels."""

import numpy as np
import pytest
import torch
from support.external_tools import mlir_opt, needs_mlir_opt
from support.graphs import op_counts
from support.op_cases import FAILING_CASES, OP_CASES
from torch import nn

import itc_mlir as itc
from itc_mlir.dialects.module import input_types, output_types
from itc_mlir.ir.storage import parse

KERNEL_OPS = ("conv", "linear", "max_pool", "avg_pool", "attention", "layer_norm", "gelu")


def cnn():
    layers = [nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    layers += [nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.SiLU(), nn.Conv2d(16, 8, 1, groups=2)]
    layers += [nn.ReLU6(), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 9)]
    return nn.Sequential(*layers).eval(), torch.randn(2, 3, 20, 20)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    return layer.eval(), torch.randn(2, 5, 16)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", OP_CASES)
def test_an_op_keeps_its_numbers_and_types(name):
    case = OP_CASES[name]
    module = case.module()
    itc.run_pipeline(module, "convert-itc-to-linalg,raise-linalg")
    case.check(itc.interpret(module, *case.inputs))
    assert input_types(module) == input_types(case.module())
    assert output_types(module) == output_types(case.module())


@pytest.mark.parametrize("name", FAILING_CASES)
def test_a_check_is_kept(name):
    case, message = FAILING_CASES[name]
    itc.run_pipeline(module := case.module(), "convert-itc-to-linalg,raise-linalg")
    with pytest.raises(itc.ExecutionError, match=message):
        itc.interpret(module, *case.inputs)


@needs_mlir_opt
@pytest.mark.parametrize("build", [cnn, encoder])
@pytest.mark.parametrize(
    "flag", ["--cse", "--linalg-generalize-named-ops", "--linalg-fuse-elementwise-ops"]
)
@pytest.mark.sampled(3)
def test_an_export_comes_back_from_mlir_opt(build, flag, tmp_path):
    torch.manual_seed(0)
    model, x = build()
    module = itc.import_torch(model, (x,))
    itc.export(module, path := tmp_path / "model.mlir")
    back = itc.load(mlir_opt(path, "--canonicalize", flag))
    torch.testing.assert_close(itc.compile(back)(x), model(x), rtol=1e-4, atol=1e-5)
    itc.run_pipeline(module, "default-pipeline")
    itc.run_pipeline(back, "raise-linalg,default-pipeline")
    ours, theirs = ({name: op_counts(one)[name] for name in KERNEL_OPS} for one in (module, back))
    assert ours == theirs or flag == "--linalg-fuse-elementwise-ops"


@pytest.mark.parametrize("build", [cnn, encoder])
def test_varying_sizes_are_raised_too(build):
    model, x = build()
    module = itc.import_torch(model, (x,), dynamic={"input" if build is cnn else "src": {0: "n"}})
    itc.run_pipeline(module, "convert-itc-to-linalg,raise-linalg")
    assert not op_counts(module)["linalg.generic"]
    x = torch.cat([x, -x, x[:1]])
    np.testing.assert_allclose(itc.interpret(module, x)[0], model(x).detach(), 1e-4, 1e-5)


def test_linalg_can_be_quantized():
    model, x = cnn()
    itc.run_pipeline(module := itc.import_torch(model, (x,)), "convert-itc-to-linalg")
    fast = itc.compile(module, quantize="w8a8", calibration=[x])
    assert fast.quantization.integer_share == 1
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=0.02)


@needs_mlir_opt
def test_packed_booleans(tmp_path):
    mask = np.random.default_rng(0).random((7, 19)) < 0.5
    literal, type_ = str(mask.tolist()).lower(), "tensor<7x19xi1>"
    (path := tmp_path / "mask.mlir").write_text(
        f"func.func @main() -> {type_} {{ %0 = arith.constant dense<{literal}> : {type_}\n"
        f"return %0 : {type_} }}"
    )
    text = mlir_opt(path).read_text()
    assert '"0x' in text
    np.testing.assert_array_equal(itc.interpret(parse(text))[0], mask)


def test_a_nest_without_results_still_makes_its_check():
    module = parse(
        """func.func @main(%x: tensor<3xi1>) -> tensor<3xi1> {
          linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
              ins(%x : tensor<3xi1>) {
          ^bb0(%holds: i1):
            cf.assert %holds, "one is false"
            linalg.yield
          }
          return %x : tensor<3xi1>
        }"""
    )
    for run in (itc.compile(module), lambda x: itc.interpret(module, x)[0]):
        assert run(np.ones(3, bool)).all()
        with pytest.raises(itc.ExecutionError, match="one is false"):
            run(np.array([True, False, True]))
