import numpy as np
import pytest
import torch
from support.quantization import calibration_of, float_module, quantized, sqnr_on_new_data

import itc_mlir as itc
from itc_mlir.compiler.calibration.entry import equalize, simplified
from itc_mlir.transforms.quantization.planning import Planner
from itc_mlir.transforms.quantization.ranges import Distribution, choose_range, encoding
from itc_mlir.transforms.quantization.weights import choose_grid, round_with_feedback


def sqnr_with(name, preset="w8a8", **rule):
    return sqnr_on_new_data(name, quantized(name, itc.Recipe(preset, [rule] if rule else [])))


@pytest.mark.parametrize(
    ("low", "high", "scale", "zero_point"),
    [(-1, 3, 4 / 255, 64), (0.5, 2, 2 / 255, 0), (-2, -0.5, 2 / 255, 255)],
)
def test_a_grid_holds_the_range_and_zero(low, high, scale, zero_point):
    assert encoding(low, high, 8) == (pytest.approx(scale), zero_point)


def test_four_bit_range_of_a_gaussian_is_near_the_known_optimum():
    values = np.random.default_rng(0).standard_normal((1, 100_000))
    gaussian = Distribution(values, np.ones_like(values), np.ones(1), (-np.inf, np.inf))
    assert choose_range("mse", gaussian, 4) == pytest.approx((-2.5, 2.5), abs=0.25)


def test_equalization_tames_outlier_channels():
    assert sqnr_with("decoder") > sqnr_with("decoder", equalize=False) + 6


@pytest.mark.parametrize("name", ["cnn", "decoder"])
def test_equalization_alone_keeps_the_numbers(name):
    equalize(module := float_module(name), "w8a8", calibration_of(name))
    assert "input_gain" in str(module)
    assert sqnr_on_new_data(name, module) > 100


@pytest.mark.parametrize(("granularity", "span"), [("channel", 128), ("group", 32)])
def test_feedback_beats_rounding_to_nearest_on_correlated_inputs(granularity, span):
    generator = np.random.default_rng(0)
    matrix = generator.standard_normal((24, 128)).astype(np.float32)
    mixing = generator.standard_normal((2, 64, 8))
    covariance = mixing @ mixing.swapaxes(1, 2) + 0.1 * np.eye(64)
    grid = choose_grid(matrix, 4, granularity, span, np.ones((1, 128), np.float32))

    def error(steps):
        blocks = (grid.values(steps) - matrix).reshape(24, 2, 64)
        return np.einsum("obi,bij,obj->", blocks, covariance, blocks)

    compensated = round_with_feedback(matrix, grid, covariance, 1e6, 1)
    np.testing.assert_array_equal(compensated, grid.rounded(compensated))
    assert error(compensated) < error(grid.rounded(grid.steps(matrix))) / 3


def test_bias_correction_removes_the_mean_error():
    torch.manual_seed(0)
    model, rows = torch.nn.Linear(64, 8, bias=False).eval(), torch.rand(256, 64) + 3
    rule = {"weight_bits": 4, "activation_bits": 16, "equalize": False, "rounding": "nearest"}
    itc.quantize(module := itc.import_torch(model, (rows,)), itc.Recipe(rules=[rule]), rows)
    errors = itc.interpret(module, rows)[0] - model(rows).detach().numpy()
    assert np.abs(errors.mean(0)).max() < errors.std() / 100


def test_a_planner_redoes_only_the_layers_that_a_recipe_changes():
    module, planner = simplified(float_module("cnn")), Planner(calibration_of("cnn"))
    before = planner.plan(module, itc.Recipe())
    rules = [{"module": "last", "activation_bits": 16}, {"module": "stem", "float": True}]
    after = planner.plan(module, itc.Recipe(rules=rules))
    assert [name for name in before if after.get(name) is not before[name]] == ["stem", "last"]


@pytest.mark.parametrize(
    ("rule", "least"),
    [
        ({"range": "minmax"}, 30),
        ({"range": "percentile"}, 30),
        ({"symmetric": True}, 30),
        ({"granularity": "tensor"}, 30),
        ({"granularity": "group", "group_size": 16}, 30),
        ({"activation_bits": 4}, 10),
        ({"activation_bits": 4, "granularity": "group"}, 10),
        ({"activation_bits": 16, "range": "dynamic"}, 38),
        ({"weight_bits": 4, "granularity": "tensor"}, 12),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["cnn", "decoder"])
def test_every_setting_gives_integer_layers(name, rule, least):
    module = quantized(name, itc.Recipe(rules=[rule]), "lower-quantization")
    layers = [op for op in module.walk() if op.name in ("itc.conv", "itc.linear")]
    assert not any("f32" in str(op.result.type) for op in layers)
    assert sqnr_on_new_data(name, module) > least
