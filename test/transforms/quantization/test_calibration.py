from pathlib import Path

import numpy as np
import pytest
import torch
from support.graphs import at, weights
from support.op_case import build_module
from support.quantization import batches, calibration_of, float_module, ops_of, quantized
from torch.utils.data import DataLoader, TensorDataset

import itc_mlir as itc
from itc_mlir.dialects.itc import LinearOp, ParameterOp, QuantizeOp, constant_value

SAVED = Path(__file__).parent / "data" / "calibration-1.safetensors"
MINMAX = itc.Recipe(rules=[{"range": "minmax", "equalize": False}])
ROWS = np.array([[-1, 0, 1], [2, 3, 0.5]], np.float32)


def tiny(gain=1):
    weight = gain * np.arange(12, dtype=np.float32).reshape(4, 3)
    return build_module(lambda x: at("fc", LinearOp(x, ParameterOp("w", weight).result)), ROWS)


def input_encoding(calibration, recipe=MINMAX):
    itc.quantize(module := tiny(), recipe, calibration)
    (op,) = ops_of(module, QuantizeOp)
    return constant_value(op.scale).item(), constant_value(op.zero_point).item()


def test_a_saved_file_of_version_1_still_reads():
    assert input_encoding(SAVED.with_stem("calibration-2")) == input_encoding(SAVED)
    assert input_encoding(SAVED) == input_encoding([ROWS]) == (pytest.approx(4 / 255), 64)


def test_a_saved_calibration_gives_the_same_model(tmp_path):
    calibration_of("cnn").save(tmp_path / "c.safetensors")
    itc.quantize(module := float_module("cnn"), "w8a8", tmp_path / "c.safetensors")
    np.testing.assert_equal(weights(module), weights(quantized("cnn")))


@pytest.mark.parametrize("mask", [-np.inf, np.inf, np.finfo(np.float32).min, -1e9])
def test_masks_stay_out_of_ranges(mask):
    assert input_encoding([ROWS, np.full_like(ROWS, mask)]) == input_encoding([ROWS])


def test_percentile_drops_a_lone_outlier_and_minmax_keeps_it():
    rows = np.random.default_rng(0).uniform(0, 1, (40_000, 3)).astype(np.float32)
    rows[5, 0] = 8
    weight = ParameterOp("w", np.arange(12, dtype=np.float32).reshape(4, 3))
    wide = build_module(lambda x: at("fc", LinearOp(x, weight.result)), rows)
    calibration = itc.calibrate(wide, rows)
    percentile = itc.Recipe(rules=[{"range": "percentile", "equalize": False}])
    assert input_encoding(calibration)[0] == pytest.approx(8 / 255)
    assert input_encoding(calibration, percentile)[0] == pytest.approx(1 / 255, rel=0.1)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x,
        lambda x: x.numpy(),
        lambda x: iter(x.split(1)),
        lambda x: [{"inputs_0": part, "labels": torch.zeros(5)} for part in x.split(5)],
        lambda x: DataLoader(TensorDataset(x, torch.zeros(len(x))), batch_size=7),
    ],
    ids=["tensor", "array", "generator", "dicts", "loader"],
)
def test_every_form_of_data_gives_the_same_model(arrange):
    images = torch.cat([batch for (batch,) in batches("cnn", 32)])
    itc.quantize(module := float_module("cnn"), "w8a8", arrange(images))
    np.testing.assert_equal(weights(module), weights(quantized("cnn")))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "quantizing fc needs calibration data"),
        ([], "is empty"),
        (5, "must be an iterable"),
        ([ROWS, ROWS[:, :2]], r"sample 1 must be float32 of shape \[2, 3\], not .* \[2, 2\]"),
        ([ROWS.astype(np.float64)], "not float64"),
        ([ROWS[0]], r"not float32 of shape \[3\]"),
        ([(ROWS, ROWS)], "has 2 tensors, but the model takes 1"),
        (["text"], "has 0 tensors"),
        ([ROWS, ROWS * np.nan], "input 0 of calibration sample 1 holds NaN"),
    ],
)
def test_faulty_data_is_refused_and_the_module_kept(data, message):
    before = str(module := tiny())
    with pytest.raises(itc.InputError, match=message):
        itc.quantize(module, "w8a8", data)
    assert str(module) == before


def test_nan_inside_the_model_names_the_layer():
    with pytest.raises(itc.InputError, match=r"sample 0 .* NaN at the input of expand"):
        itc.calibrate(float_module("cnn"), torch.full((2, 3, 12, 12), torch.inf))


def test_the_calibration_of_other_weights_is_refused():
    with pytest.raises(itc.InputError, match="weights of fc have changed"):
        itc.quantize(tiny(gain=2), "w8a8", SAVED)
    with pytest.raises(itc.InputError, match="nothing on fc"):
        itc.quantize(tiny(), "w8a8", calibration_of("cnn"))


def test_a_broken_file_is_refused(tmp_path):
    (tmp_path / "cut").write_bytes(SAVED.read_bytes()[:-9])
    itc.save(tiny(), tmp_path / "m.mlir")
    faults = {"cut": "not a whole", "m.safetensors": "not a calibration", "none": "cannot read"}
    for name, message in faults.items():
        with pytest.raises(itc.FormatError, match=message):
            itc.Calibration.load(tmp_path / name)


@pytest.mark.parametrize("name", ["0.bias", "1.weight"])
def test_any_changed_weight_is_noticed(name, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LayerNorm(3), torch.nn.Linear(3, 3))
    itc.calibrate(itc.import_torch(model.eval(), ROWS), [ROWS]).save(tmp_path / "c")
    model.get_parameter(name).data[1] += 1
    with pytest.raises(itc.InputError, match=f"weights of {name[0]} have changed"):
        itc.quantize(itc.import_torch(model, ROWS), "w8a8", tmp_path / "c")


def test_a_file_of_zeros_is_refused(tmp_path):
    data = SAVED.read_bytes()
    header = data[: 8 + int.from_bytes(data[:8], "little")]
    (tmp_path / "c").write_bytes(header.ljust(len(data), bytes(1)))
    with pytest.raises(itc.FormatError, match="seen no sample of fc"):
        itc.Calibration.load(tmp_path / "c")


def test_a_dataset_and_a_name_in_capitals_are_data(tmp_path):
    with (tmp_path / "d.NPY").open("wb") as file:
        np.save(file, ROWS)
    rows = TensorDataset(torch.from_numpy(ROWS), torch.arange(2))
    assert input_encoding(rows) == input_encoding(tmp_path / "d.NPY") == input_encoding([ROWS])
