"""The committed package, installed in a new environment outside the checkout."""

import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

pytestmark = pytest.mark.slow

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
    return subprocess.check_output(command, cwd=cwd, text=True)


@pytest.fixture(scope="module")
def bin_folder(tmp_path_factory):
    environment = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", environment)
    run(environment / "bin/pip", "install", f"torch=={version('torch').partition('+')[0]}")
    return environment / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_compiles_and_runs(source, bin_folder, pytestconfig, tmp_path):
    if source == "wheel":
        run("git", "clone", "--quiet", pytestconfig.rootpath, tmp_path / "clone")
        run(sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone")
        (package,) = tmp_path.glob("*.whl")
    else:
        package = f"git+{pytestconfig.rootpath.as_uri()}"
    run(bin_folder / "pip", "uninstall", "--yes", "itc-mlir")
    run(bin_folder / "pip", "install", package)
    (tmp_path / "net.py").write_text(MODEL)

    assert "float32[1, 8, 7, 7]" in run(bin_folder / "itc", "run", "net.py:build", cwd=tmp_path)
    run(bin_folder / "itc", "import", "net.py:build", "-o", "net.mlir", cwd=tmp_path)
    fused = run(bin_folder / "itc-opt", "--fuse-conv-bn-relu", "net.mlir", cwd=tmp_path)
    assert "itc.fused" in fused
    run(bin_folder / "python", "-W", "error:ITC leaves", "net.py", cwd=tmp_path)

    plugin = shutil.copytree(pytestconfig.rootpath / "examples" / "plugin", tmp_path / "plugin")
    run(bin_folder / "pip", "install", plugin, "lit", "filecheck")
    run(bin_folder / "lit", plugin / "test")
