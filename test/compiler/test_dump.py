import re

import numpy as np
import pytest
import torch
from support.hard_cases import Net

import itc_mlir as itc
from itc_mlir.cli.main import main
from itc_mlir.ir.storage import parse
from itc_mlir.lowering.kernels import conversion

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
STAGES = ["01-imported", "02-quantized", "03-fused", "04-linalg", "05-kernels"]


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    """The folder, and the result of a model that ends by clamping at 0.375."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("dump")
    model = Net(lambda m, x: m.linear(x).clamp(max=0.375), linear=torch.nn.Linear(16, 24)).eval()
    options = {"quantize": "w8a8", "calibration": [X], "target": "avx2", "threads": 3}
    fast = itc.compile(model, (X,), **options, dump_dir=folder)
    fast(X[:1])
    return folder, fast(X).numpy()


@pytest.mark.parametrize("stage", STAGES)
def test_edit_changes_the_result(stage, dumped):
    folder, before = dumped
    text, edits = re.subn(r"3\.750*e-01|0\.375", "0.125", (folder / f"{stage}.mlir").read_text())
    assert edits and before.max() > 0.3
    (folder / "edited.mlir").write_text(text)
    module = itc.load(folder / "edited.mlir")
    results = [itc.compile(module)(X.numpy())]
    if stage != STAGES[-1]:
        results += itc.interpret(module, X)
    for result in results:
        tolerance = 0.03 if stage == STAGES[0] else 1e-6
        np.testing.assert_allclose(result, before.clip(max=0.125), atol=tolerance)


def test_loop_stage_remembers_its_target_and_runs_on_others(dumped):
    folder, before = dumped
    module = itc.load(folder / "05-kernels.mlir")
    program = itc.compile(module).executable.program
    assert (program.target.name, program.threads) == ("avx2", 3)
    np.testing.assert_allclose(itc.compile(module, target="host")(X), before, atol=1e-6)
    with pytest.raises(itc.InputError, match="loop stage cannot be interpreted"):
        itc.interpret(module, X)


def test_bad_edit_names_its_line(dumped, capsys):
    folder, _ = dumped
    lines = (folder / "05-kernels.mlir").read_text().splitlines()
    at = next(n for n, line in enumerate(lines) if "func.func private" in line) + 1
    lines.insert(at, "%grid = arith.constant dense<1.0> : vector<2x2xf32>")
    (folder / "bad.mlir").write_text("\n".join(lines))
    assert main(["compile", str(folder / "bad.mlir"), "-o", str(folder / "bad.itc")]) == 1
    assert f"bad.mlir:{at + 1}:1: arith.constant" in capsys.readouterr().err


def test_command_dumps_each_target(dumped, tmp_path):
    source = str(dumped[0] / "01-imported.mlir")
    assert main(["compile", source, "--target", "neon,avx2", "--dump-dir", str(tmp_path)]) == 0
    names = {path.stem for path in tmp_path.glob("*.mlir")}
    assert names == {*STAGES, "05-kernels.neon"} - {"02-quantized"}


def test_written_kernel_with_every_kind_of_op_runs(pytestconfig):
    text = (pytestconfig.rootpath / "test/filecheck/lowering/kernels/syntax.mlir").read_text()
    fast = itc.compile(parse(text), threads=1)
    assert not fast(np.zeros(16, np.float32)).any()
    with pytest.raises(itc.ExecutionError, match="the sum is negative"):
        fast(np.full(16, -0.5, np.float32))


def test_a_dump_plans_the_kernels_only_once(tmp_path, monkeypatch):
    plans, real = [], conversion.plan_main
    monkeypatch.setattr(conversion, "plan_main", lambda *a: plans.append(a) or real(*a))
    model, x = torch.nn.Linear(8, 8).eval(), torch.randn(3, 8)
    fast = itc.compile(model, (x,), dump_dir=tmp_path)
    assert len(plans) == 1
    torch.testing.assert_close(itc.compile(itc.load(tmp_path / "05-kernels.mlir"))(x), fast(x))
