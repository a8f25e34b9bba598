import inspect
import os
import subprocess
import sys

import numpy as np
import pytest
from support.external_tools import MLIR_OPT, needs_mlir_opt
from support.graphs import IMAGE, conv_bn_relu, op_counts

from itc_mlir.cli.opt import main
from itc_mlir.compiler.pipeline import PASSES, pass_class
from itc_mlir.ir.interpreter import interpret
from itc_mlir.ir.storage import load, parse, save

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
        "import sys; from itc_mlir.cli.opt import main; from itc_mlir.compiler.pipeline import *\n"
        "[*map(pass_class, PASSES)]\n"
        "assert main(['in.mlir', '--default-pipeline', '--convert-itc-to-linalg']) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize(
    "comment",
    [
        "expected-warning {{x}}",
        "expected-remark @+1 {{x}}",
        "expected-note @below {{x}}",
        "expected-error-re {{a{{.*}}}}",
        "expected-error-re {{a{{(}}}}",
        "expected-errors {{x}}",
        "expected-error @+x {{x}}",
        "expected-error {x}",
    ],
)
def test_an_unmet_or_malformed_expectation_fails(folder, capsys, comment):
    (folder / "fine.mlir").write_text(RELU.format(f"// {comment}", "%x"))
    assert main(["fine.mlir", "--verify-diagnostics"]) == 1
    assert "fine.mlir:" in capsys.readouterr().err


@needs_mlir_opt
def test_a_pipe_into_mlir_opt_carries_the_weights(capsys):
    assert main(["in.mlir", "-fuse-conv-bn-relu", "-export-linalg"]) == 0
    text = subprocess.check_output([MLIR_OPT, "--cse"], input=capsys.readouterr().out, text=True)
    expected = interpret(conv_bn_relu(), IMAGE)
    np.testing.assert_allclose(interpret(parse(text), IMAGE), expected, 1e-5, 1e-6)


def test_help_lists_the_options_of_a_pass(capsys):
    with pytest.raises(SystemExit):
        main(["-help"])
    assert "recipe=<str>" in capsys.readouterr().out


def test_a_call_tree_that_would_explode_is_refused(folder, capsys):
    call = "func.call @f{}() : () -> ()\n"
    bodies = [call.format(level + 1) * 2 for level in range(40)] + [""]
    text = "".join(f"func.func @f{n}() {{ {body} return }}\n" for n, body in enumerate(bodies))
    (folder / "tree.mlir").write_text(text)
    assert main(["tree.mlir", "--inline"]) == 1
    assert "the limit of 500,000 ops" in capsys.readouterr().err
