import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import itc_mlir as itc
from itc_mlir.cli.main import main

MODELS = """\
import torch

class Difference(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.arange(12.0))

    def forward(self, left, right):
        return (left - right) * self.gain

def bare():
    return Difference().eval()

def build():
    return bare(), (torch.full((2, 12), 3.0),), {"right": torch.ones(2, 12)}

def pair():
    return torch.nn.AdaptiveMaxPool1d(1, return_indices=True).eval(), torch.tensor([[1.0, 5.0]])

def broken():
    return 1 / 0

def nothing():
    pass
"""
LEFT, RIGHT = np.random.default_rng(0).standard_normal((2, 2, 12), np.float32)
EXPECTED = (LEFT - RIGHT) * np.arange(12)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net.py").write_text(MODELS)
    np.save("left.npy", LEFT)
    np.save("right.npy", RIGHT)
    np.savez("named.npz", right=RIGHT, left=LEFT)
    np.savez("unnamed.npz", LEFT, RIGHT)


def succeed(command):
    assert main(command.split()) == 0


def test_an_artifact_runs_and_is_timed(capsys):
    succeed("compile net.py:build -o net.itc")
    succeed("run net.itc -i named.npz -o out.npy")
    np.testing.assert_allclose(np.load("out.npy"), EXPECTED, rtol=1e-6)
    succeed("bench net.itc --seconds 0.01")
    assert " ms" in capsys.readouterr().out
    for command in (
        "run net.itc --interpret",
        "run net.itc --quantize w8a8",
        "export net.itc -o o",
    ):
        assert main(command.split()) == 1
        assert "net.itc is already compiled" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["compile net.py:build", "compile net.mlir"])
def test_dynamic_serves_other_shapes(command, capsys):
    succeed("import net.py:build --dynamic -o net.mlir")
    succeed(f"{command} --dynamic -o net.itc")
    np.savez("long.npz", np.tile(LEFT, (3, 1)), np.tile(RIGHT, (3, 1)))
    succeed("run net.itc -i long.npz -o out.npy")
    np.testing.assert_allclose(np.load("out.npy"), np.tile(EXPECTED, (3, 1)), rtol=1e-6)
    for other in ("run net.mlir", "bench net.itc --seconds 0.01", "profile net.mlir"):
        succeed(other)
    np.savez("uneven.npz", np.tile(LEFT, (3, 1)), RIGHT)
    assert main(["run", "net.itc", "-i", "uneven.npz"]) == 1
    assert "axis 0" in capsys.readouterr().err


def model_file(name):
    if name.endswith(".mlir"):
        succeed(f"import net.py:build -o {name}")
    if name.endswith(".pt2"):
        namespace = {}
        exec(MODELS, namespace)
        torch.export.save(torch.export.export(*namespace["build"]()), name)
    return name


@pytest.mark.parametrize("inputs", ["left.npy -i right.npy", "named.npz", "unnamed.npz"])
@pytest.mark.parametrize("model", ["net.py:build", "net.py:bare", "net.pt2", "net.mlir"])
def test_run_takes_every_kind_of_model_and_input(model, inputs):
    succeed(f"run {model_file(model)} -i {inputs} -o out.npy")
    np.testing.assert_allclose(np.load("out.npy"), EXPECTED, rtol=1e-6)


@pytest.mark.parametrize("options", ["", "--interpret"])
def test_run_prints_the_examples_result(options, capsys):
    succeed(f"run net.py:build {options}")
    assert capsys.readouterr().out.startswith("output_0: float32[2, 12]\n[[ 0.  2.  4.")


def test_several_outputs_go_to_an_npz():
    succeed("run net.py:pair -o out.npz")
    outputs = {name: array.tolist() for name, array in np.load("out.npz").items()}
    assert outputs == {"output_0": [[5]], "output_1": [[1]]}


@pytest.mark.parametrize("architecture", ["BertModel", "GPT2LMHeadModel"])
def test_run_loads_a_model_of_transformers(architecture):
    model_class = getattr(transformers, architecture)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    model = model_class(model_class.config_class(**sizes)).eval()
    model.save_pretrained("checkpoint")
    ids = torch.tensor([[3, 9, 4]])
    np.save("ids.npy", ids.numpy())
    succeed("run hf:checkpoint -i ids.npy -o out.npz")
    np.testing.assert_allclose(np.load("out.npz")["output_0"], model(ids)[0].detach(), atol=1e-5)


def test_export_writes_a_file_that_runs_alone():
    succeed("export net.py:build -o upstream.mlir")
    np.testing.assert_allclose(itc.interpret(itc.load("upstream.mlir"), LEFT, RIGHT)[0], EXPECTED)


def test_bench_times_both_engines(capsys):
    succeed(f"bench net.py:build --seconds 0.01 --threads {torch.get_num_threads()}")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["compiled", "itc", "eager", "speedup"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run net.onnx", "cannot read net.onnx"),
        ("run net.tflite", "is not a .pt2, a .onnx, a .mlir"),
        ("run missing.mlir", "missing.mlir"),
        ("run missing.pt2", "no such file"),
        ("run garbage.pt2", "not an archive"),
        ("run other.pt2", "cannot load other.pt2"),
        ("run net.py:absent", "no function 'absent'"),
        ("run net.py:broken", "net.py:21: ZeroDivisionError"),
        ("run net.py:nothing", "must return a model"),
        ("run net.py:bare", "give them with --input"),
        ("run hf:.", "cannot load hf:."),
        ("run net.py:build -i missing.npy", "cannot read missing.npy"),
        ("run net.py:build -i pickled.npy", "not a whole .npy"),
        ("run net.py:build -i garbage.pt2", "not a whole .npy"),
        ("run net.py:build -i unnamed.npz -i left.npy", "takes 2 inputs, but got 3"),
        ("run net.py:build -i named.npz -i named.npz", "a second time"),
        ("run net.py:build --target vax", "vax"),
        ("run net.py:pair", "2 outputs"),
        ("export net.py:build --format tflite", "unknown format 'tflite'"),
    ],
)
def test_errors_name_the_cause_and_leave_the_output_alone(command, message, capsys):
    Path("garbage.pt2").write_text("garbage")
    Path("other.pt2").write_bytes(Path("named.npz").read_bytes())
    np.save("pickled.npy", np.array([{}]))
    Path("out.npy").write_text("earlier")
    assert main([*command.split(), "-o", "out.npy"]) == 1
    error = capsys.readouterr().err
    assert error.startswith("error: ")
    assert message in error
    assert "unexpected" not in error
    assert Path("out.npy").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "unneeded"),
    [("--help", "numpy"), ("bench net.mlir --seconds 0.01", "torch")],
)
def test_commands_import_only_what_they_need(arguments, unneeded):
    model_file("net.mlir")
    script = f"""
import sys
sys.modules[{unneeded!r}] = None
from itc_mlir.cli.main import main
sys.exit(main())
"""
    subprocess.run([sys.executable, "-c", script, *arguments.split()], check=True)
