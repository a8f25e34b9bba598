import shlex

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.external_tools import run_in_iree
from support.hard_cases import INT8_CASES, Net
from support.quantization import MODELS, batches, calibration_of, cnn, float_module, quantized
from support.targets import RUNNABLE_TARGETS
from torch import nn

import itc_mlir as itc
from itc_mlir.cli.main import main as itc_command
from itc_mlir.cli.opt import main as itc_opt
from itc_mlir.support.metrics import centred_sqnr, sqnr
from tools import fashion_mnist

LEAST_SQNR = {
    "w8a8": 35,
    "w8a16": 42,
    "w8a8-mixed": 35,
    "w8a8-dynamic": 35,
    "w4a8": 20,
    "w4a8-dynamic": 20,
}


@pytest.mark.filterwarnings("error:the quantized model")
@pytest.mark.parametrize("name", INT8_CASES)
def test_hard_cases(name):
    model, inputs, data = INT8_CASES[name]()
    fast = itc.compile(model, inputs, quantize="w8a8", calibration=data)
    assert sqnr(model(*inputs).detach(), fast(*inputs)) >= 25
    assert fast.quantization.integer_share > 0.8


@pytest.mark.parametrize("preset", LEAST_SQNR)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(2)
def test_every_preset_runs_in_integers_and_follows_eager(name, preset):
    fast = itc.compile(float_module(name), quantize=preset, calibration=calibration_of(name))
    (batch,) = batches(name, 1, seed=1)
    measured = sqnr(MODELS[name][0]()(*batch), fast(*batch))
    assert measured >= LEAST_SQNR[preset]
    assert fast.quantization.sqnr == pytest.approx(measured, abs=5)
    # Attention stays in float, and the dynamic presets spare the depthwise convolution.
    of_cnn = 0.9191 if "dynamic" in preset else 1
    share = of_cnn if name == "cnn" else 37376 / (37376 + 2048)
    assert fast.quantization.integer_share == pytest.approx(share, abs=1e-4)


@pytest.mark.parametrize("preset", ["w8a8-dynamic", "w4a8-dynamic"])
def test_dynamic_presets_need_no_data(preset, capsys):
    (batch,) = batches("cnn", 1)
    fast = itc.compile(cnn(), batch, quantize=preset)
    measured = centred_sqnr(cnn()(*batch), fast(*batch))
    assert fast.quantization.sqnr == pytest.approx(measured, abs=0.1)
    assert fast.quantization.sqnr > LEAST_SQNR[preset] - 3
    printed = capsys.readouterr().err
    assert f"SQNR {fast.quantization.sqnr:.1f} dB, 91.9%" in printed
    assert "in float: depthwise\n" in printed


def _branches(m, x):
    left, right = F.relu(m.split(x)).chunk(2, 1)
    joined = torch.cat([F.max_pool2d(left, 2), m.down(right), F.avg_pool2d(x, 2)], 1)
    return m.out(F.hardtanh(m.mix(joined)).flatten(1))


def _recurrence(m, x):
    state = x[:, 0]
    for step in x.unbind(1):
        state = torch.tanh(m.cell(state) + step)
    return state


def _tied(m, ids):
    return F.linear(m.norm(m.mix(m.embed(ids))), m.embed.weight)


STRUCTURES = {
    "branches": lambda: (
        Net(
            _branches,
            split=nn.Conv2d(3, 12, 1),
            down=nn.Conv2d(6, 6, 2, 2, groups=2),
            mix=nn.Conv2d(15, 5, 3, padding=1),
            out=nn.Linear(45, 7),
        ),
        lambda: torch.randn(2, 3, 6, 6),
    ),
    "recurrence": lambda: (Net(_recurrence, cell=nn.Linear(9, 9)), lambda: torch.randn(8, 4, 9)),
    "tied": lambda: (
        Net(_tied, embed=nn.Embedding(20, 16), mix=nn.Linear(16, 16), norm=nn.LayerNorm(16)),
        lambda: torch.randint(20, (2, 5)),
    ),
    "conv1d": lambda: (nn.Conv1d(4, 6, 3, dilation=2), lambda: torch.randn(2, 4, 30)),
    "conv3d": lambda: (nn.Conv3d(2, 4, 2, padding=1), lambda: torch.randn(1, 2, 3, 4, 5)),
    "transposed": lambda: (nn.ConvTranspose2d(4, 6, 3, 2), lambda: torch.randn(1, 4, 5, 5)),
    "strided": lambda: (nn.Linear(6, 4), lambda: torch.randn(6, 5).T),
    "vector": lambda: (nn.Linear(24, 2), lambda: torch.randn(24)),
}


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.sampled(2)
def test_other_structures(name):
    torch.manual_seed(0)
    model, draw = STRUCTURES[name]()
    x, data = draw(), [draw() for _ in range(32)]
    fast = itc.compile(model.eval(), (x,), quantize="w8a8", calibration=data)
    assert sqnr(model(x).detach(), fast(x)) > 28
    assert fast.quantization.integer_share == 1


def test_a_sum_too_long_for_32_bits_does_not_wrap():
    model, x = nn.Linear(70_000, 2).eval().requires_grad_(False), torch.ones(1, 70_000)
    model.weight.fill_(1)
    recipe = itc.Recipe(rules=[{"rounding": "nearest"}])
    assert sqnr(model(x), itc.compile(model, (x,), quantize=recipe, calibration=[x])(x)) > 40


def test_another_shape_reuses_the_calibration_and_the_weights(runs):
    model, data = cnn(), batches("cnn", 16)
    fast = itc.compile(model, data[0], quantize="w8a8", calibration=iter(data))
    larger = torch.randn(3, 3, 16, 12)
    assert 35 < sqnr(model(larger), fast(larger)) < 80
    assert runs[-1] is not fast.executable
    first, second = fast.executable.program.constants, runs[-1].program.constants
    assert max(first, key=np.size).ctypes.data in [array.ctypes.data for array in second]


def test_a_poor_result_warns():
    model, x = nn.Linear(16, 16, bias=False).eval().requires_grad_(False), torch.randn(64, 16)
    with pytest.warns(UserWarning, match="calibration data is unlike it"):
        itc.compile(model, (x,), quantize="w8a8", calibration=x / 100)
    # Large inputs that cancel leave a result below the size of one step.
    model.weight -= model.weight.mean(1, keepdim=True)
    recipe = itc.Recipe(rules=[{"equalize": False}])
    with pytest.warns(UserWarning, match="far from the float one: its SQNR"):
        itc.compile(model, (x + 1000,), quantize=recipe, calibration=x + 1000)


def test_a_model_without_layers_warns():
    with pytest.warns(UserWarning, match="nothing was quantized"):
        itc.compile(nn.Tanh().eval(), (torch.ones(3),), quantize="w8a8-dynamic")


def test_data_without_a_preset_is_refused():
    with pytest.raises(itc.InputError, match="add quantize="):
        itc.compile(float_module("cnn"), calibration=batches("cnn", 1))


@pytest.mark.parametrize("path", ["annotated", "linalg", "iree", *RUNNABLE_TARGETS])
@pytest.mark.sampled(4)
def test_every_path_agrees_with_the_integer_module(path, tmp_path):
    module, (batch,) = quantized("cnn"), batches("cnn", 1, seed=1)
    (expected,) = itc.interpret(quantized("cnn", passes="lower-quantization"), *batch)
    if path == "iree":
        itc.export(module, tmp_path / "m.mlir")
        assert "xi32>" in (tmp_path / "m.mlir").read_text()
        (got,) = run_in_iree(tmp_path / "m.mlir", module, *batch)
    elif path in RUNNABLE_TARGETS:
        got = itc.compile(module, target=path)(*batch)
    else:
        itc.run_pipeline(module, "convert-itc-to-linalg" if path == "linalg" else [])
        (got,) = itc.interpret(module, *batch)
    assert sqnr(expected, got) > 55


def test_the_commands_calibrate_once_and_quantize(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    itc.save(float_module("cnn"), "m.mlir")
    images = torch.cat([batch for (batch,) in batches("cnn", 32)])
    np.save("data.npy", images.numpy())
    np.save("x.npy", images[:2].numpy())
    commands = [
        (itc_opt, "m.mlir --calibrate='data=data.npy output=c.safetensors' -o same.mlir"),
        (itc_opt, "m.mlir --quantize=calibration=c.safetensors -o q.mlir"),
        (itc_command, "run q.mlir -i x.npy -o steps.npy"),
        (itc_command, "run m.mlir --quantize w8a8 --calibration data.npy -i x.npy -o once.npy"),
    ]
    for command, line in commands:
        assert command(shlex.split(line)) == 0
    np.testing.assert_array_equal(np.load("steps.npy"), np.load("once.npy"))
    assert 35 < sqnr(cnn()(images[:2]), np.load("once.npy")) < 80


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "measure", "least"),
    [("resnet50", "sqnr_db", 18), ("mobilenetv2", "sqnr_db", 12), ("minilm", "cosine", 0.9985)],
)
def test_the_workloads_keep_their_accuracy(name, measure, least):
    from tools.workloads import WORKLOADS

    workload = WORKLOADS[name]
    model, data = workload.model(), workload.evaluation()
    fast = itc.compile(model, data[0], quantize="w8a8", calibration=workload.calibration())
    expected, got = (torch.cat([run(*inputs) for inputs in data]) for run in (model, fast))
    assert workload.quality(data, expected, got)[measure] >= least
    assert fast.quantization.integer_share >= (0.94 if workload.transformer else 1)


@pytest.mark.slow
@pytest.mark.skipif(not fashion_mnist.DATA.is_dir(), reason="needs dataset-fashion-mnist")
def test_a_trained_cnn_keeps_its_accuracy():
    results = fashion_mnist.accuracies(["w8a8"])
    assert results["float"] > 88
    assert results["w8a8"] >= results["float"] - 0.3
