import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.graphs import IMAGE, at, conv_bn_relu, parameter, weights
from support.op_case import build_module, random

from itc_mlir.compiler.pipeline import run_pipeline
from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import origins
from itc_mlir.dialects.types import BOOL, FLOATS, INTEGERS
from itc_mlir.ir.interpreter import interpret
from itc_mlir.ir.storage import load, parse, save
from itc_mlir.support.errors import FormatError

SAVED = Path(__file__).parent / "data" / "version_1.mlir"
UPSTREAM = """
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %w = arith.constant dense_resource<fc.weight> : tensor<2xf32>
  %c = arith.constant dense<[0xFF800000, 1234567.0]> : tensor<2xf32>
  %e = tensor.empty() : tensor<2xf32>
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],
    iterator_types = ["parallel"]
  } ins(%w, %c : tensor<2xf32>, tensor<2xf32>) outs(%e : tensor<2xf32>) {
  ^bb0(%a: f32, %b: f32, %out: f32):
    %sum = arith.addf %a, %b : f32
    linalg.yield %sum : f32
  } -> tensor<2xf32> loc("fc"("model.py":3:0))
  func.return %0 : tensor<2xf32>
}
{-#
  dialect_resources: { builtin: { fc.weight: "0x040000000000803F00000040" } }
#-}
"""


@pytest.fixture
def path(tmp_path):
    save(conv_bn_relu(), tmp_path / "m.mlir")
    return tmp_path / "m.mlir"


def assert_computes(module, reference):
    np.testing.assert_allclose(interpret(module, IMAGE), interpret(reference, IMAGE), 1e-5, 1e-6)


@pytest.mark.parametrize("passes", ["", "default-pipeline", "convert-itc-to-linalg"])
@pytest.mark.parametrize("generic", [False, True])
def test_round_trip(tmp_path, passes, generic):
    module = conv_bn_relu()
    run_pipeline(module, passes)
    save(module, tmp_path / "m.mlir", generic=generic)
    loaded = load(tmp_path / "m.mlir")
    assert loaded.is_structurally_equivalent(module)
    assert origins(loaded) == origins(module)
    assert sorted(os.listdir(tmp_path)) == ["m.mlir", "m.safetensors"]
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


def test_version_1_still_loads():
    assert_computes(load(SAVED), conv_bn_relu())


@pytest.mark.parametrize("dtype", [BOOL, *INTEGERS, *FLOATS], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)])
def test_every_kind_of_array(tmp_path, dtype, shape):
    array = random(*shape, dtype=dtype, low=0, high=7)(np.random.default_rng(0))
    array = np.asarray(array).T
    save(build_module(lambda: itc.ParameterOp("w", array)), tmp_path / "m.mlir")
    np.testing.assert_array_equal(weights(load(tmp_path / "m.mlir"))["w"], array, strict=True)


def test_awkward_names(tmp_path):
    names = ["w", "w", "w#2", "__metadata__", 'größe "\n{-#', ""]
    parts = [at(name, parameter(name, 2, seed=n)).result for n, name in enumerate(names)]
    module = build_module(lambda: itc.ConcatOp(parts, 0))
    save(module, tmp_path / "größe [1].mlir")
    loaded = load(tmp_path / "größe [1].mlir")
    np.testing.assert_array_equal(interpret(loaded), interpret(module))
    assert list(weights(loaded)) == ["w", "w#3", "w#2", "__metadata__#2", *names[4:]]
    assert origins(loaded) == origins(module)


def test_the_pair_can_be_renamed_and_the_text_copied(path):
    assert_computes(load(shutil.copy(path, path.with_stem("copy"))), conv_bn_relu())
    path.with_suffix(".safetensors").rename(path.with_name("n.safetensors"))
    assert_computes(load(path.rename(path.with_stem("n"))), conv_bn_relu())


def test_a_checkpoint_of_the_same_name_is_spared(tmp_path):
    save_file({"theirs": IMAGE}, tmp_path / "model.safetensors")
    save(conv_bn_relu(), tmp_path / "model.mlir")
    assert list(load_file(tmp_path / "model.safetensors")) == ["theirs"]
    assert_computes(load(tmp_path / "model.mlir"), conv_bn_relu())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "m.safetensors is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-4]), "cannot read the weights file"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1] + b"\0"), "does not match"),
    ],
)
def test_bad_weights_file(path, spoil, message):
    spoil(path.with_suffix(".safetensors"))
    with pytest.raises(FormatError, match=rf"m\.mlir:3:5: .*{message}"):
        load(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("12x3x3x3", "12x3x9x1", r"3:5: .*but float32\[12, 3, 3, 3\] in the weights file"),
        ('"bn.mean"', '"bn.men"', "5:5: .*has no array 'bn.men'"),
        ("version = 1", "version = 2", "1:1: .*version is 2"),
        ("itc.relu", "itc.rellu", r"10:\d+: .*itc\.rellu"),
        ("1x12x3x3", "1x12x3x4", r"4:5: itc\.conv at conv .*must be tensor<1x12x3x3xf32>"),
    ],
)
def test_bad_text(path, old, new, message):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(FormatError, match=rf"m\.mlir:{message}"):
        load(path)


def test_damaged_text_never_raises_anything_else(path):
    text = path.read_text()
    tokens, refused = list(re.finditer(r"\w+|\S", text)), 0
    for index, token in enumerate(tokens[::3]):
        try:
            other = ("", "-1", "[", "9" * 30, "f32")[index % 5]
            parse(text[: token.start()] + other + text[token.end() :], path)
        except FormatError as error:
            refused += bool(re.match(r".*m\.mlir:\d+:\d+: ", str(error)))
    assert refused > 0.8 * len(tokens[::3])


class Killed(BaseException):
    pass


@pytest.mark.parametrize("failure", [Killed(), OSError(28, "No space left on device")])
@pytest.mark.parametrize("renames", [0, 1, 2])
def test_an_interrupted_save_leaves_a_pair_that_loads(path, monkeypatch, renames, failure):
    rename, done = Path.replace, []

    def failing(source, target):
        if len(done) == renames:
            raise failure
        done.append(rename(source, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", failing)
        with suppress(Killed, FormatError):
            save(conv_bn_relu(seed=1), path)
    assert_computes(load(path), conv_bn_relu(seed=int(renames == 2)))
    save(conv_bn_relu(seed=2), path)
    assert sorted(os.listdir(path.parent)) == ["m.mlir", "m.safetensors"]


@pytest.mark.parametrize("name", [".", "no/folder.mlir", "x" * 300])
def test_unwritable_path(tmp_path, name):
    with pytest.raises(FormatError, match="cannot write"):
        save(conv_bn_relu(), tmp_path / name)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("flag", [None, "--mlir-print-debuginfo", "--mlir-print-op-generic"])
def test_upstream_text_with_resources(flag):
    text = UPSTREAM
    if flag:
        tool = shutil.which("mlir-opt-22") or pytest.skip("mlir-opt-22 is not installed")
        text = subprocess.check_output([tool, flag], input=text, text=True)
    module = parse(text)
    assert weights(module)["fc.weight"].tolist() == [1, 2]
    assert interpret(module, np.zeros(2, np.float32))[0].tolist() == [-np.inf, 1234569]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('00000040"', '"', "takes 8 bytes, but the resource has 4"),
        ('00000040"', 'zz"', "not hexadecimal"),
        ("<fc.weight>", "<other>", "no data for dense_resource<other>"),
        ("#-}", "", "not closed"),
    ],
)
def test_bad_resources(old, new, message):
    with pytest.raises(FormatError, match=message):
        parse(UPSTREAM.replace(old, new))
