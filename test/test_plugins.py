"""Plugins register themselves for good, so each test that loads one has a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import itc_mlir as itc

EXAMPLE = Path(__file__).parents[1] / "examples" / "plugin"
MODEL = """
import torch, itc_mlir as itc
from itc_snake.torch_op import snake

class Model(torch.nn.Linear):
    def forward(self, x):
        return snake(super().forward(x))

model, x = Model(8, 8).eval(), torch.randn(3, 8)
torch.testing.assert_close(itc.compile(model, (x,))(x), model(x))
itc.save(itc.import_torch(model, (x,)), "model.mlir")
torch.testing.assert_close(torch.from_numpy(itc.interpret(itc.load("model.mlir"), x)[0]), model(x))
"""
SCALED = """
import numpy as np
from itc_mlir import plugins

@plugins.op
class Scaled(plugins.UnaryOp):
    name = "mine.scaled"

@plugins.lowering(Scaled)
def lower(op, builder, x):
    return builder.map(x.shape, lambda body: body.read(x) * {factor})

@plugins.evaluator(Scaled)
def evaluate(op, x):
    return x.astype(np.float64)
"""
USE = """
import numpy as np, itc_mlir as itc
from itc_mlir.ir.storage import parse
itc.load_plugin("mine.py")
module = parse('''func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = mine.scaled %x : tensor<2xf32>
  return %y : tensor<2xf32> }''')
print(itc.compile(module)(np.ones(2, "f")))
itc.interpret(module, np.ones(2, "f"))
"""


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.mark.slow
def test_the_example_loads_by_its_entry_point(tmp_path):
    site, source = tmp_path / "site", shutil.copytree(EXAMPLE, tmp_path / "source")
    install = ["install", "--no-deps", "--no-build-isolation", "--target", site, source]
    python("-m", "pip", *install, check=True)
    environment = os.environ | {"PYTHONPATH": str(site)}
    run = python("-c", MODEL, cwd=tmp_path, env=environment)
    assert run.returncode == 0, run.stderr
    with (source / "test" / "lit.cfg.py").open("a") as settings:
        settings.write(f"config.environment['PYTHONPATH'] = {str(site)!r}")
    run = python("-c", "import lit.main; lit.main.main()", "-v", source / "test")
    assert run.returncode == 0, run.stdout


def test_a_file_loads_by_a_flag():
    flags = ["--recognize-snake", "--load-plugin", EXAMPLE / "itc_snake" / "plugin.py"]
    run = python("-m", "itc_mlir.cli.opt", *flags, EXAMPLE / "test" / "snake.mlir")
    assert "snake.activation" in run.stdout, run.stderr


def test_an_edit_reaches_the_code_and_a_wrong_type_is_caught(tmp_path):
    for factor in (2, 3):
        (tmp_path / "mine.py").write_text(SCALED.format(factor=factor))
        run = python("-c", USE, cwd=tmp_path)
        assert run.stdout == f"[{factor}. {factor}.]\n", run.stderr
        assert "evaluate must give tensor<2xf32>" in run.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        (SCALED.replace("mine.", "itc."), "needs a dialect name that ITC does not use"),
    ],
)
def test_a_broken_plugin_is_named(source, message, tmp_path):
    (tmp_path / "broken.py").write_text(source)
    with pytest.raises(itc.InputError, match=rf"cannot load the plugin .*broken.py: .*{message}"):
        itc.load_plugin(tmp_path / "broken.py")
