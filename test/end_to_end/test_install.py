"""The committed package, installed in a new environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest

# One worker runs both cases, so that torch is installed once.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]

NO_FALLBACK = """
import warnings, itc_mlir
warnings.simplefilter("error", itc_mlir.FallbackWarning)
"""
"""`itc.accelerate` would otherwise pass by leaving the whole model to PyTorch."""

MODEL = """
import torch

def build():
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
    return net.eval(), (torch.randn(1, 3, 9, 9),)

if __name__ == "__main__":
    net, args = build()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(net, backend="itc")(*args), net(*args))
"""


def run(*command, cwd=None):
    """Without PYTHONPATH, which could lead back to the checkout."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=cwd, env=variables, text=True)


@pytest.fixture(scope="module")
def bin_folder(tmp_path_factory):
    """pip picks its torch. That takes gigabytes, so the folder is not kept for a later look."""
    environment = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", environment)
    yield environment / "bin"
    shutil.rmtree(environment)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_compiles_and_runs(source, bin_folder, pytestconfig, tmp_path):
    if source == "wheel":
        run("git", "clone", "--quiet", pytestconfig.rootpath, tmp_path / "clone")
        run(sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone")
        (wheel,) = tmp_path.glob("*.whl")
        location = wheel.as_uri()
    else:
        # Older releases of pip take a URL without a host for a path.
        location = f"git+{pytestconfig.rootpath.as_uri()}".replace("://", "://localhost", 1)
    run(bin_folder / "pip", "uninstall", "--yes", "itc-mlir")
    run(bin_folder / "pip", "install", f"itc-mlir[demo] @ {location}")

    readme = (pytestconfig.rootpath / "README.md").read_text("utf-8")
    examples = re.findall(r"^```python\n(.*?)^```$", readme, re.MULTILINE | re.DOTALL)
    assert len(examples) >= 2
    for example in examples:
        (tmp_path / "example.py").write_text(NO_FALLBACK + example)
        run(bin_folder / "python", "example.py", cwd=tmp_path)

    (tmp_path / "net.py").write_text(NO_FALLBACK + MODEL)
    assert "float32[1, 8, 7, 7]" in run(bin_folder / "itc", "run", "net.py:build", cwd=tmp_path)
    run(bin_folder / "itc", "import", "net.py:build", "-o", "net.mlir", cwd=tmp_path)
    fused = run(bin_folder / "itc-opt", "--fuse-conv-bn-relu", "net.mlir", cwd=tmp_path)
    assert "itc.fused" in fused
    run(bin_folder / "python", "net.py", cwd=tmp_path)

    plugin = shutil.copytree(pytestconfig.rootpath / "examples" / "plugin", tmp_path / "plugin")
    run(bin_folder / "pip", "install", plugin, "lit", "filecheck")
    run(bin_folder / "lit", plugin / "test")
