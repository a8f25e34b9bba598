import copy
import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from support.outliers import Cnn, Transformer, seeded

import itc_mlir as itc
from itc_mlir.analysis.comparing.difference import Difference
from itc_mlir.cli.main import main
from itc_mlir.support.metrics import mean_cosine, sqnr
from itc_mlir.support.user_code import load_user_code

UNEQUALIZED = itc.Recipe("w8a8", [{"equalize": False}])
WRONG_PASS = """\
from xdsl.passes import ModulePass
from itc_mlir.dialects import itc
from itc_mlir.transforms.driver import apply_rules

def rule(op: itc.ReluOp):
    return itc.AbsOp(op.input).result if isinstance(op.input.owner, itc.AddOp) else None

class Wrong(ModulePass):
    name = "relu-to-abs"

    def apply(self, ctx, op):
        apply_rules(op, [rule])
"""


@pytest.fixture(scope="module")
def cnn():
    model, data = seeded(Cnn)
    return model, itc.import_torch(model, data[0]), data


@pytest.fixture
def folder(cnn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    itc.save(cnn[1], "m.mlir")
    np.save("data.npy", torch.cat([x for (x,) in cnn[2]]))
    Path("wrong.py").write_text(WRONG_PASS)


@pytest.mark.parametrize("kind", [Cnn, Transformer])
@pytest.mark.parametrize("depth", range(3))
@pytest.mark.sampled(2)
def test_a_planted_outlier_ranks_first(kind, depth):
    model, data = seeded(kind, 3)
    planted, reader = model.plant(depth)
    worst = itc.compare(model, data[0], quantize=UNEQUALIZED, data=data).ranking[0]
    assert (worst.name, worst.quantized_for) == (planted, (reader,))


@pytest.mark.parametrize("depth", [0, 2])
def test_a_huge_weight_on_a_dead_channel_ranks_its_layer_first(depth):
    (model, data), name = seeded(Cnn, 3), f"blocks.{depth}.second"
    model.blocks[depth].norm.bias.data[0] = -100
    model.blocks[depth].second.weight.data[0, 0, 1, 1] = 200
    recipe = itc.Recipe("w8a8", [{"equalize": False, "granularity": "tensor"}])
    assert itc.compare(model, data[0], quantize=recipe, data=data).ranking[0].name == name


@pytest.mark.parametrize("native", [False, True])
def test_the_cause_is_told_from_its_victims(cnn, native):
    model, _, data = cnn
    other = copy.deepcopy(model)
    other.blocks[1].first.weight.data.neg_()
    found = itc.compare(model, data[0], against=other, data=data[:2], native=native)
    layers = {layer.name: layer for layer in found.layers}
    cause, victim = layers["blocks.1.first"], layers["blocks.2.first"]
    assert found.ranking[0] is cause is found.first_divergence
    assert cause.caused < 10 < 100 < cause.inherited
    assert victim.sqnr < 40 < 100 < victim.caused
    assert cause.effect == pytest.approx(found.sqnr, abs=0.01)
    assert not found.passed


class BatchStatistics(torch.nn.Sequential):
    """Its norm becomes several groups of ops, with tensors of one shape."""

    shape = (2, 3, 6, 6)

    def __init__(self):
        norms = (torch.nn.BatchNorm2d(3, track_running_stats=False) for _ in range(8))
        super().__init__(*(part for norm in norms for part in (torch.nn.Conv2d(3, 3, 1), norm)))


@pytest.mark.parametrize("kind", [Cnn, Transformer, BatchStatistics])
def test_no_layer_of_a_right_model_diverges_at_any_stage(kind):
    model, data = seeded(kind, 1)
    module = itc.import_torch(model, data[0])
    for step in ("simplify", "fuse-and-lay-out", "convert-itc-to-linalg"):
        itc.run_pipeline(module, step)
        found = itc.compare(model, data[0], against=module)
        assert len(found.layers) >= 8
        assert min(min(layer.sqnr, layer.caused) for layer in found.layers) > 80


@pytest.mark.parametrize("kind", [Cnn, Transformer])
@pytest.mark.parametrize("preset", ["w8a8", "w8a8-dynamic"])
def test_equalized_tensors_are_not_taken_for_errors(kind, preset):
    model, data = seeded(kind, 4)
    found = itc.compare(model, data[0], None, preset, data, data=data[:1])
    assert min(layer.caused for layer in found.layers) > 28
    assert found.ranking[0].effect > found.sqnr


def test_rescaled_floats_of_the_integer_stage_are_not_taken_for_errors(cnn):
    _, module, data = cnn
    found = itc.compare(module, quantize="w8a8", data=data, passes="default-pipeline")
    assert found.passed
    assert min(layer.sqnr for layer in found.layers) > 25


def test_the_figures_are_those_of_the_tensors(cnn):
    model, module, data = cnn
    fast = itc.compile(module, quantize="w8a8", calibration=data)
    with torch.no_grad():
        expected, got = (torch.cat([f(*x) for x in data]).ravel().numpy() for f in (model, fast))
    (output,) = itc.compare(model, data[0], against=fast, data=iter(data)).outputs
    assert output.sqnr == pytest.approx(sqnr(expected, got))
    assert output.cosine == pytest.approx(mean_cosine(expected, got), abs=1e-9)
    assert output.largest_error == pytest.approx(np.abs(expected - got).max())


def test_the_reference_is_eager_even_where_the_import_is_not():
    class Traitor(torch.nn.Module):
        def forward(self, x):
            return x * (2 if torch.compiler.is_exporting() else 3)

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), Traitor(), torch.nn.Tanh()).eval()
    found = itc.compare(model, (torch.ones(2, 4),))
    assert found.first_divergence.name == found.ranking[0].name == "1"


def test_clipping_is_counted():
    model, x = torch.nn.Linear(4, 4).eval(), torch.linspace(-1, 1, 8).reshape(2, 4)
    recipe = itc.Recipe("w8a8", [{"equalize": False, "range": "minmax"}])
    beyond = x * torch.tensor([5.0, 1, 1, 1])[None].expand(2, 4) * torch.tensor([[1.0], [0]])
    (layer,) = itc.compare(model, (x,), quantize=recipe, calibration=[x], data=[beyond]).layers
    assert layer.clipped == 1 / 8


def test_shared_masks_do_not_hide_errors_and_a_new_nan_is_the_worst():
    expected = np.array([-np.inf, -3e38, np.nan, 3.0, 4.0])
    assert Difference().add(expected, expected + np.array([0, 0, 0, 0, 0.5])).sqnr == 20
    assert Difference().add(expected, np.array([*expected[:4], np.nan])).sqnr == -math.inf
    assert Difference().add(expected, np.array([0, *expected[1:]])).sqnr == -math.inf


def test_memory_does_not_grow_with_the_samples():
    x = torch.randn(1, 4, 64, 64)
    module = itc.import_torch(torch.nn.Conv2d(4, 4, 1).eval(), (x,))

    def peak(count):
        tracemalloc.start()
        itc.compare(module, data=(x.numpy() + n for n in range(count)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(60) < 1.5 * peak(6)


def test_a_wrong_pass_is_named(cnn, folder):
    _, module, data = cnn
    passes = [
        "simplify",
        load_user_code("wrong.py:Wrong", "pass")(),
        "fuse-and-lay-out,convert-to-kernels",
    ]
    found = itc.compare(module, data[0], passes=passes)
    assert [step.sqnr > 100 for step in found.passes] == [True, False, True, True]
    assert (found.faulty_pass, found.first_divergence.name) == ("relu-to-abs", "blocks.0.relu#2")


def test_the_exit_status_follows_the_threshold(folder, capsys):
    quantized = ["compare", "m.mlir", "--quantize=w8a8", "--calibration=data.npy"]
    assert main([*quantized, "--json=c.json"]) == 0
    saved = json.loads(Path("c.json").read_text())
    assert (saved["version"], saved["samples"], saved["passed"]) == (1, 8, True)
    assert saved["layers"][0]["inherited"] == "inf"
    assert main([*quantized, "--min-sqnr", str(saved["sqnr"] + 0.1)]) == 1
    assert main(["compare", "m.mlir", "--passes=simplify", "--passes=wrong.py:Wrong"]) == 1
    assert "error: pass relu-to-abs changed the numbers" in capsys.readouterr().err


def test_bad_input_is_named(cnn):
    _, module, data = cnn
    other = itc.import_torch(torch.nn.ReLU().eval(), data[0])
    for options, message in [
        ({"data": []}, "the comparison data is empty"),
        ({"data": [torch.ones(1, 2)]}, r"sample 0 must be float32 of shape \[1, 3, 10, 10\]"),
        ({"against": other}, "one version gives"),
        ({"against": itc.import_torch(torch.nn.ReLU().eval(), (torch.ones(2),))}, "version takes"),
        ({"calibration": data}, "did you mean data="),
        ({"min_sqnr": "high"}, "min_sqnr must be a number"),
    ]:
        with pytest.raises(itc.InputError, match=message):
            itc.compare(module, data[0], **options)
