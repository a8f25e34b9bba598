import inspect
import os
import subprocess
import sys

import numpy as np
import pytest
from support.graphs import IMAGE, conv_bn_relu, op_counts

from itc_mlir.cli.opt import main
from itc_mlir.interpreter import interpret
from itc_mlir.pipeline import PASSES, pass_class
from itc_mlir.storage import load, save

COMMAND = [sys.executable, "-m", "itc_mlir.cli.opt"]
RELU = "func.func @main(%x: tensor<f32>) {{\n  {}\n  %0 = itc.relu {} : tensor<f32>\n  return\n}}\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(conv_bn_relu(), "in.mlir")
    return tmp_path


def assert_folded_and_equal(path):
    module = load(path)
    assert op_counts(module)["batch_norm"] == 0
    expected = interpret(conv_bn_relu(), IMAGE)
    np.testing.assert_allclose(interpret(module, IMAGE), expected, 1e-5, 1e-6)


@pytest.mark.parametrize("output", ["out.mlir", "in.mlir"])
def test_output_has_its_weights_beside_it(output):
    assert main(["--fuse-conv-bn-relu", "in.mlir", "-o", output]) == 0
    assert_folded_and_equal(output)


@pytest.mark.parametrize("first", ["--cse", "--fold-batch-norm"])
def test_a_pipe_carries_the_weights_to_another_folder(folder, capsys, first):
    assert main([first, "in.mlir"]) == 0
    text = capsys.readouterr().out
    assert ("external_resources" in text) == (first != "--cse")
    (folder / "other").mkdir()
    second = [*COMMAND, "--fuse-conv-bn-relu", "-o", "out.mlir"]
    subprocess.run(second, input=text, text=True, cwd="other", check=True)
    os.remove("in.safetensors")
    assert_folded_and_equal("other/out.mlir")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.mlir"], "cannot read absent.mlir: No such file"),
        (["in.safetensors"], "cannot read in.safetensors as MLIR text"),
        (["bad.mlir"], "bad.mlir:3:3: error: value %y is not defined\n  %0 = itc.relu %y"),
        (["in.mlir", "--fuse-conv-rellu"], "did you mean --fuse-conv-relu?"),
        (["in.mlir", "-p", "cze"], "did you mean 'cse'?"),
        (["in.mlir", "--cse=depth=2"], "bad options for pass cse"),
        (["in.mlir", "bad.mlir"], "expected one input file"),
    ],
)
def test_a_failure_leaves_the_output_untouched(folder, capsys, arguments, message):
    (folder / "bad.mlir").write_text(RELU.format("", "%y"))
    (folder / "out.mlir").write_text("earlier")
    assert main([*arguments, "-o", "out.mlir"]) == 1
    assert message in capsys.readouterr().err
    assert (folder / "out.mlir").read_text() == "earlier"


@pytest.mark.parametrize(
    ("comment", "operand", "message"),
    [
        ("// expected-error @+1 {{not defined}}", "%y", ""),
        ("// expected-error @+1 {{not defined}}", "%x", "parts.mlir:9: expected error"),
        ("// expected-error @+1 {{other words}}", "%y", "parts.mlir:9:3: error"),
        ("// expected-error {{not defined}}", "%y", "parts.mlir:9:3: error"),
    ],
)
def test_verify_diagnostics(folder, capsys, comment, operand, message):
    parts = RELU.format("", "%x") + "// -----\n" + RELU.format(comment, operand)
    (folder / "parts.mlir").write_text(parts)
    assert main(["parts.mlir", "--split-input-file", "--verify-diagnostics"]) == bool(message)
    assert message in capsys.readouterr().err


def test_help_describes_each_pass(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    with pytest.raises(SystemExit):
        main(["--help"])
    text = capsys.readouterr().out
    for name in PASSES:
        assert pass_class(name).name == name
        assert f"--{name}" in text
        assert inspect.getdoc(pass_class(name)).split("\n")[0] in text


def test_torch_is_never_imported():
    script = (
        "import sys; from itc_mlir.cli.opt import main; from itc_mlir.pipeline import *\n"
        "[*map(pass_class, PASSES)]\n"
        "assert main(['in.mlir', '--default-pipeline', '--convert-itc-to-linalg']) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
