import json
from pathlib import Path

import pytest
import torch

import itc_mlir as itc
from itc_mlir.analysis.profiling.profiles import KernelProfile, Peaks, Profile
from itc_mlir.cli.main import main

X = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def cnn():
    torch.manual_seed(0)
    conv = torch.nn.Conv2d
    return torch.nn.Sequential(conv(3, 8, 3), torch.nn.ReLU(), conv(8, 4, 1)).eval()


def test_kernels_have_their_modules_work_and_time():
    profile = itc.profile(cnn(), (X,), seconds=0.01)
    first, second = (kernel for kernel in profile.kernels if kernel.multiply_adds)
    assert (first.modules, first.multiply_adds) == (("0", "1"), 14 * 14 * 8 * 27)
    assert (second.modules, second.multiply_adds) == (("2",), 14 * 14 * 4 * 8)
    assert first.share_of_peak * profile.peaks.float_multiply_adds == pytest.approx(
        first.multiply_adds / first.time
    )
    assert first.name in str(profile)


def test_integer_kernels_are_set_against_the_integer_peak():
    fast = itc.compile(cnn(), (X,), quantize="w8a8", calibration=[X])
    profile = itc.profile(fast, (X,), seconds=0.01)
    kernel = next(kernel for kernel in profile.kernels if kernel.integer)
    assert kernel.share_of_peak * profile.peaks.integer_multiply_adds == pytest.approx(
        kernel.multiply_adds / kernel.time
    )


def test_a_lookup_does_not_count_its_whole_table():
    table = torch.nn.Embedding(10_000, 16).eval()
    profile = itc.profile(table, (torch.arange(4),), seconds=0.01)
    assert sum(kernel.bytes for kernel in profile.kernels) == 4 * 8 + 2 * 4 * 16 * 4


def test_the_json_format_stays(tmp_path):
    kernel = KernelProfile("conv_0", ("[bold]a",), 0.5, 100, True, 40, 0.25, 0.125)
    profile = Profile((kernel,), "avx2, 1 thread", Peaks(200.0, 800.0, 640.0))
    profile.save_json(tmp_path / "profile.json")
    saved = Path(__file__).parent / "data" / "profile_version_1.json"
    assert json.loads((tmp_path / "profile.json").read_text()) == json.loads(saved.read_text())
    assert "[bold]a" in str(profile)


@pytest.fixture
def saved_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    itc.save(itc.import_torch(cnn(), (X,)), "m.mlir")


def test_the_command_writes_a_trace_and_shows_a_kernel(saved_model, capsys):
    assert main(["profile", "m.mlir", "--seconds=0.01", "--json=p.json", "--trace=t.json"]) == 0
    kernels = json.loads(Path("p.json").read_text())["kernels"]
    _, *events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [kernel["name"] for kernel in kernels]
    assert events[1]["ts"] == events[0]["dur"] == pytest.approx(kernels[0]["time"] * 1e6, abs=1e-3)
    assert main(["profile", "m.mlir", "--show", kernels[-1]["name"]]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("of peak", "func.func", "define", "\nkernel."))


def test_bad_input_is_named(saved_model, capsys):
    assert main(["profile", "m.mlir", "--show", "nothing"]) == 1
    assert "no kernel 'nothing'; did you mean" in capsys.readouterr().err
    with pytest.raises(itc.InputError, match="seconds must be a positive number"):
        itc.profile(cnn(), (X,), seconds=0)
    with pytest.raises(itc.InputError, match="give `args`"):
        itc.profile(itc.load("m.mlir"))
