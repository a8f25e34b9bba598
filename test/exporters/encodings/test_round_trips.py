"""Writing encodings, and quantizing a float module with them."""

import json

import numpy as np
import pytest
from support.edge_models import (
    PLAIN,
    example,
    float_module,
    model_and_data,
    quantized_module,
    result_of,
)
from support.graphs import weights
from support.onnx_files import exported, tensor_names

import itc_mlir as itc
from itc_mlir.dialects import itc as ops
from itc_mlir.dialects.types import dtype_of
from itc_mlir.exporters.encodings.reading import read_encodings
from itc_mlir.support.metrics import sqnr

NEAREST = PLAIN | {"rounding": "nearest"}


def integers(module, name):
    """The distinct arrays that are dequantized: weights and activations."""
    seen = set()

    def observe(value, array):
        if any(isinstance(use.operation, ops.DequantizeOp) and not use.index for use in value.uses):
            seen.add((str(array.dtype), array.shape[-1], array.astype(np.int32).tobytes()))

    module = module.clone()
    itc.run_pipeline(module, "cse")
    itc.interpret(module, *example(name), observe=observe)
    return seen


def written(module, folder, version):
    return exported(module, folder, "aimet", "model.encodings", version=version)


@pytest.mark.parametrize(
    ("name", "recipe", "version"),
    [
        *(("cnn", ["w8a8"], version) for version in ("0.6.1", "1.0.0", "2.0.0")),
        ("cnn", ["w8a16", {"granularity": "tensor", "symmetric": True}], "1.0.0"),
        ("cnn", ["w8a8", PLAIN], "torch"),
        ("llama", ["w8a8-mixed"], "0.6.1"),
        ("llama", ["w4a8"], "1.0.0"),
        ("llama", ["w4a8"], "2.0.0"),
        ("llama", ["w8a8", PLAIN], "torch"),
    ],
)
def test_reading_gives_back_the_integers(name, recipe, version, tmp_path):
    module = quantized_module(name, *recipe)
    path, again = written(module, tmp_path, version), module.clone()
    encodings = read_encodings(path)
    assert not encodings.problems
    if version != "torch":
        names = tensor_names(tmp_path / "model.onnx")
        assert {*encodings.activations, *encodings.parameters} <= set(names)
    assert encodings.parameters.keys() <= model_and_data(name)[0].state_dict().keys()

    itc.run_pipeline(again, "remove-quantization")
    assert not integers(again, name)
    assert itc.apply_encodings(again, path) == []
    itc.export(module, tmp_path / "first.onnx", "onnx")
    itc.export(again, tmp_path / "again.onnx", "onnx")
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "again.onnx").read_bytes()
    assert sqnr(result_of(module, name), result_of(again, name)) > 100
    if name == "cnn":
        assert integers(again, name) == integers(module, name)


@pytest.mark.parametrize("name", ["cnn", "llama"])
@pytest.mark.parametrize("version", ["2.0.0", "torch"])
def test_encodings_apply_to_the_original_model(name, version, tmp_path):
    module, fresh = quantized_module(name, "w8a8", NEAREST), float_module(name)
    itc.apply_encodings(fresh, written(module, tmp_path, version))
    text = written(fresh, tmp_path, version).read_text()
    assert text == written(module, tmp_path, version).read_text()
    expected = result_of(fresh, name)
    itc.run_pipeline(fresh, "default-pipeline")
    layers = [op for op in fresh.walk() if isinstance(op, ops.WeightedOp)]
    assert {str(dtype_of(op.input)) for op in layers} == {"uint8"}
    assert sqnr(expected, result_of(fresh, name)) > 35


def test_equalized_encodings_are_not_taken_for_the_originals(tmp_path):
    module, fresh = quantized_module("cnn"), float_module("cnn")
    before = str(fresh)
    with pytest.raises(itc.InputError, match=r"match no tensor.*stem\.input_"):
        itc.apply_encodings(fresh, written(module, tmp_path, "1.0.0"))
    assert str(fresh) == before
    with pytest.raises(itc.UnsupportedError, match="equalize"):
        written(module, tmp_path, "torch")


def file_of(folder, *entries):
    (folder / "m.encodings").write_text(json.dumps({"version": "2.0.0", "encodings": entries}))
    return folder / "m.encodings"


def entry(name, dtype="int8", scale=0.01, **more):
    return {"name": name, "output_dtype": dtype, "y_scale": scale, **more}


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (entry("fc.weight", "int2"), "fc.weight has 2 bits"),
        (entry("image", "int32"), "image has 32 bits"),
        (entry("fc.weight", scale=[0.1] * 3, axis=0), r"fc.weight has shape \[10, 16\]"),
        (entry("fc.weight", scale=[0.1] * 10, axis=5), "along axis 5"),
        (entry("fc.weight", scale=[[0.1] * 10] * 2, axis=1, block_size=8), "blocks of 8"),
        (entry("fc.wieght"), "match no tensor of the module: fc.wieght"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(faulty, message, tmp_path):
    module = float_module("cnn")
    with pytest.raises(itc.ItcError, match=message):
        itc.apply_encodings(module, file_of(tmp_path, entry("stem.weight"), faulty))
    assert str(module) == str(float_module("cnn"))


def test_leniency_and_warnings(tmp_path):
    module = float_module("cnn")
    path = file_of(tmp_path, entry("other"), entry("fc.weight", scale=1e-5), entry("output_0"))
    with pytest.warns(UserWarning) as caught:
        assert itc.apply_encodings(module, path, strict=False) == ["other"]
    assert ["another model's" in str(one.message) for one in caught] == [True, False]
    steps = result_of(module, "cnn") / 0.01
    np.testing.assert_allclose(steps, steps.round(), atol=1e-4)
    with pytest.raises(itc.InputError, match="quantized already"):
        itc.apply_encodings(module, path)


def test_a_32_bit_bias_is_rounded_to_its_grid(tmp_path):
    module = float_module("cnn")
    itc.apply_encodings(module, file_of(tmp_path, entry("fc.bias", "int32", 0.125)))
    bias = model_and_data("cnn")[0].fc.bias.detach().numpy()
    np.testing.assert_array_equal(weights(module)["fc.bias"], (bias * 8).round() / 8)
