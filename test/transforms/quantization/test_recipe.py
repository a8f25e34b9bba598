import json
from pathlib import Path

import pytest
from support.quantization import float_module, quantized

from itc_mlir import FormatError, InputError, Recipe
from itc_mlir.compiler.calibration.entry import simplified
from itc_mlir.transforms.quantization.layers import find_layers
from itc_mlir.transforms.quantization.recipe import Settings, as_recipe

SAVED = Path(__file__).parent / "data" / "recipe-1.json"


def settings(name, recipe):
    layers = find_layers(simplified(float_module(name)))
    return {layer.name: recipe.settings_of(layer) for layer in layers}


def test_a_saved_recipe_applies_its_rules_in_order():
    chosen = settings("cnn", as_recipe(str(SAVED)))
    assert chosen["stem"].float
    assert chosen["expand"] == Settings(activation_bits=16, range="minmax")
    assert chosen["project"] == Settings(range="minmax")
    assert chosen["classify"] == Settings()


def test_the_last_rule_wins():
    rules = [{"float": True}, {"module": "last", "float": False}]
    chosen = settings("cnn", Recipe("w8a8", rules))
    assert [name for name in chosen if not chosen[name].float] == ["last"]


def test_a_folded_batch_norm_names_its_convolution():
    assert settings("cnn", Recipe(rules=[{"module": "norm", "float": True}]))["stem"].float


def test_mixed_finds_its_layers_by_structure():
    chosen = settings("decoder", Recipe("w8a8-mixed"))
    assert [name for name in chosen if chosen[name].activation_bits == 16] == ["e", "f"]


@pytest.mark.parametrize(("name", "kept"), [("decoder", ["f"]), ("cnn", ["depthwise"])])
def test_four_bits_spare_the_head_and_depthwise_layers(name, kept):
    chosen = settings(name, Recipe("w4a8"))
    assert [layer for layer in chosen if chosen[layer].weight_bits == 8] == kept


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "r.json").write_text(SAVED.read_text(), encoding, newline="\r\n")
    assert Recipe.load(tmp_path / "r.json") == Recipe.load(SAVED)


def test_a_width_may_have_a_decimal_point(tmp_path):
    (tmp_path / "r.json").write_text(SAVED.read_text().replace("16", "16.0"))
    assert Recipe.load(tmp_path / "r.json") == Recipe.load(SAVED)


def test_saving_keeps_everything(tmp_path):
    Recipe.load(SAVED).save(tmp_path / "r.json")
    assert json.loads((tmp_path / "r.json").read_text()) == json.loads(SAVED.read_text())


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"module": "depthwize", "float": True}, "matches no .* did you mean 'depthwise'"),
        ({"op": "head", "float": True}, "kinds of layer are conv, depthwise, linear$"),
        ({"op": "Conv2d", "float": True}, "did you mean 'conv'"),
        ({"weight_bit": 4}, "unknown key 'weight_bit'; did you mean 'weight_bits'"),
        ({"weight_bits": 7}, "must be 4 or 8, not 7; did you mean 8"),
        ({"activation_bits": "16"}, 'must be 4, 8 or 16, not "16"'),
        ({"float": 1}, "must be false or true, not 1"),
        ({"range": "min-max"}, "did you mean 'minmax'"),
        ({"module": 3, "float": True}, "must be a string"),
        ({"module": "stem"}, "sets nothing"),
        ("stem", "must be an object"),
        ({"granularity": "group", "activation_bits": 16}, "classify cannot have both"),
    ],
)
def test_a_faulty_rule_is_named(rule, message):
    with pytest.raises(InputError, match=message):
        quantized("cnn", Recipe("w8a8", [rule]))


def test_a_misspelt_preset_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'w8a8-dynamic'"):
        as_recipe("w8a8_dynamic")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1,', "not valid JSON.* line 1"),
        ("[]", "one JSON object"),
        ('{"version": 2}', "version must be 1, not 2"),
        ('{"preset": "w8a8"}', "version must be 1"),
        ('{"version": 1, "rule": []}', "did you mean 'rules'"),
        ('{"version": 1, "rules": {}}', "must be a list"),
        ('{"version": 1, "preset": "w8a8", "preset": "w4a8"}', "'preset' appears twice"),
        (None, "cannot read"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "r.json").write_text(text)
    with pytest.raises(FormatError, match=message) as raised:
        as_recipe(tmp_path / "r.json")
    assert "r.json" in str(raised.value)
