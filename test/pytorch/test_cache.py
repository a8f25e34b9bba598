"""A warm start skips the trace, and never gives a stale model."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.hard_cases import Net
from torch import nn
from torch.utils.data import DataLoader

import itc_mlir as itc
from itc_mlir.importers.torch import entry as frontend
from itc_mlir.pytorch.warm_start.entry import MODELS
from itc_mlir.support import cache
from itc_mlir.transforms.quantization.recipe import PRESETS

X = torch.linspace(-2, 2, 24).reshape(3, 8)
FACTOR = 2.0


class Scaled(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layer, self.activation = nn.Linear(8, 8), nn.ReLU()
        self.scale, self.offsets = 1.5, [torch.ones(8)]
        self.eval()

    def forward(self, x):
        outside = FACTOR + float(os.environ.get("SHIFT", "0"))
        return {"y": self.activation(self.layer(x)) * self.scale * outside + self.offsets[0]}


@pytest.fixture
def traces(monkeypatch):
    made, real = [], frontend.import_program
    monkeypatch.setattr(frontend, "import_program", lambda *a, **k: made.append(1) or real(*a, **k))
    return made


def entries(folder):
    return sorted(Path(folder).rglob("*.itc"))


def assert_right(model, **options):
    with torch.no_grad():
        torch.testing.assert_close(itc.compile(model, (X,), **options)(X), model(X))


def test_an_unchanged_model_is_not_traced_again(traces, tmp_path):
    assert_right(Scaled())
    assert_right(Scaled())
    itc.compile(Scaled(), (-X,)).save(tmp_path / "model.o")
    assert len(traces) == 1


def _set(name, value):
    return lambda model, _: setattr(model, name, value)


CHANGES = {
    "one weight": lambda model, _: model.layer.weight.data[3, 3].add_(1e-3),
    "an attribute": _set("scale", 1.5001),
    "an activation": _set("activation", nn.Tanh().eval()),
    "a tensor in a list": lambda model, _: model.offsets[0].mul_(2),
    "a hook": lambda model, _: model.layer.register_forward_hook(lambda *call: -call[2]),
    "a global": lambda _, patch: patch.setattr(sys.modules[__name__], "FACTOR", 3.0),
    "the environment": lambda _, patch: patch.setenv("SHIFT", "0.0001"),
    "a patched class": lambda _, patch: patch.setattr(nn.ReLU, "forward", lambda _, x: x.abs()),
    "ITC": lambda _, patch: patch.setattr(cache, "_compiler_digest", lambda: "another"),
    "PyTorch": lambda _, patch: patch.setattr(torch, "__version__", "2.99.0"),
}


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_a_miss(change, verify, traces, monkeypatch):
    assert_right(Scaled(), verify=verify)
    CHANGES[change](model := Scaled(), monkeypatch)
    assert_right(model, verify=verify)
    assert len(traces) == 2


def test_other_options_are_a_miss(traces):
    for options in [{"threads": 1}, {"threads": 2}, {"target": "neon"}, {"cache": False}]:
        itc.compile(Scaled(), (X,), **{"threads": 1} | options)
    assert len(traces) == 4


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.sampled(3)
def test_every_preset_starts_warm(preset, traces):
    options = {"quantize": preset, "calibration": [(X,), (-X,)]}
    first = itc.compile(Scaled(), (X,), **options)(X)
    traces.clear()
    torch.testing.assert_close(itc.compile(Scaled(), (X,), **options)(X), first)
    assert not traces


def test_edited_source_is_a_miss(traces, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for limit in (100, 100, 200):  # Which the example does not reach.
        (tmp_path / "edited.py").write_text(f"def clip(_, x):\n    return x.clamp(max={limit})\n")
        sys.modules.pop("edited", None)
        importlib.invalidate_caches()
        fast = itc.compile(Net(importlib.import_module("edited").clip).eval(), (X,))
        assert fast(1000 * X).max() == limit
    assert len(traces) == 2


def test_quantized_model_follows_its_data_and_recipe(traces, capsys):
    def compiled(recipe, samples):
        return itc.compile(Scaled(), (X,), quantize=recipe, calibration=samples)

    first, again = compiled("w8a8", [X, -X]), compiled("w8a8", [X.clone(), -X])
    assert len(traces) == 1 and again.quantization == first.quantization
    assert len(set(capsys.readouterr().err.splitlines())) == 1
    assert torch.equal(again(X)["y"], first(X)["y"])
    assert torch.equal(again(X[:2])["y"], first(X)["y"][:2])
    assert not torch.equal(compiled("w8a8", [X, -3 * X])(X)["y"], first(X)["y"])
    assert not torch.equal(compiled("w8a16", [X, -X])(X)["y"], first(X)["y"])


def test_data_that_can_be_read_once_is_left_for_calibration(traces):
    for _ in range(2):
        itc.compile(Scaled(), (X,), quantize="w8a8", calibration=iter([X]))
    assert len(traces) == 2


def test_a_loader_is_known_by_its_samples(traces):
    for data in (X, X.clone(), 2 * X):
        itc.compile(Scaled(), (X,), quantize="w8a8", calibration=DataLoader(data, batch_size=3))
    assert len(traces) == 2


@pytest.mark.parametrize("damage", ["truncated", "changed", "another model's"])
def test_bad_entry_is_replaced(damage, traces, cache_folder):
    assert_right(Scaled())
    (entry,) = entries(cache_folder)
    good = entry.read_bytes()
    assert_right(Scaled(seed=1))
    (other,) = set(entries(cache_folder)) - {entry}
    changed = good.replace(torch.ones(8).numpy().tobytes(), bytes(32))
    entry.write_bytes({"truncated": good[:-9], "changed": changed}.get(damage, other.read_bytes()))
    assert_right(Scaled())
    assert len(traces) == 3 and entry.read_bytes() == good


def test_least_recently_used_entry_goes_and_no_other_file(traces, cache_folder, monkeypatch):
    assert_right(Scaled(1))
    (entry,) = entries(cache_folder)
    (notes := entry.with_name("notes.txt")).write_text("mine")
    monkeypatch.setattr(MODELS, "most_bytes", 2.5 * entry.stat().st_size)
    for seed in (2, 1, 3, 1):
        assert_right(Scaled(seed))
    assert len(traces) == 3 and len(entries(cache_folder)) == 2 and notes.exists()


def test_unusable_folder_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ITC_CACHE_DIR", str(tmp_path / "file"))
    assert_right(Scaled())


def test_a_new_process_starts_warm_without_xdsl():
    script = """
import sys, torch, itc_mlir as itc
torch.manual_seed(0)
model, x = torch.nn.Linear(8, 8).eval(), torch.ones(2, 8)
itc.compile(model, (x,))(x)
itc.compile(model, (x,), quantize="w8a8", calibration=[x])(x)
print("xdsl" in sys.modules)
"""
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert runs == ["True\n", "False\n"]


@pytest.mark.parametrize("options", [{}, {"quantize": "w8a8-dynamic"}])
def test_a_size_that_the_model_tests_against_a_file(options, traces, tmp_path):
    class Limited(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if x.shape[0] > int(limit.read_text()) else 1)

    limit, model, x = tmp_path / "limit", Limited(8, 8).eval(), torch.randn(20, 8)
    for rows in ("100", "100", "10"):
        limit.write_text(rows)
        fast = itc.compile(model, (X,), dynamic=True, **options)
    assert len(traces) == 2
    torch.testing.assert_close(fast(x), model(x).detach(), rtol=0, atol=0.1)
