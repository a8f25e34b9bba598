import os
import shutil
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from support.benches import Mortal, Priced, Unreliable
from support.outliers import seeded

import itc_mlir as itc
from itc_mlir.analysis.tuning import entry
from itc_mlir.analysis.tuning.history import History
from itc_mlir.cli.main import main
from itc_mlir.support.metrics import sqnr

CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)
START = itc.Recipe("w8a8", [{"equalize": False, "range": "minmax"}])


class Chain(torch.nn.Sequential):
    """One channel between layers 2 and 4 is so large that it ruins the others."""

    shape = (32, 64)

    def __init__(self):
        layers = [torch.nn.Linear(64, 64) for _ in range(3)]
        super().__init__(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2])
        layers[1].weight.data[0] *= 300
        layers[2].weight.data[:, 0] /= 300


@pytest.fixture(scope="module")
def chain():
    model, data = seeded(Chain)
    return model, itc.import_torch(model, data[0]), data


@pytest.fixture(scope="module")
def tuned(chain, tmp_path_factory):
    model, _, data = chain
    folder = tmp_path_factory.mktemp("tuned")
    files = {"output": folder / "recipe.json", "history": folder / "history.json"}
    return tune_by_price(model, data, min_sqnr=30, **files), files


def tune(model, data, **options):
    return itc.tune(model, data[0], quantize=START, calibration=data, threads=1, **options)


def tune_by_price(model, data, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entry, "Bench", Priced)
        return tune(model, data, **options)


def test_only_the_layer_at_fault_is_changed_and_the_target_holds_on_new_data(chain, tuned):
    (model, _, data), (recipe, files) = chain, tuned
    (rule,) = recipe.rules[1:]
    assert rule["module"] == "4"
    assert "dB at the output" in rule["reason"]
    assert recipe.tuning.candidates[0].score < 20 < 30 < recipe.tuning.best.held_out_score
    assert itc.Recipe.load(files["output"]) == recipe
    x = torch.randn(Chain.shape)
    fast = itc.compile(model, (x,), quantize=recipe, calibration=data)
    assert sqnr(model(x).detach().numpy(), fast(x).numpy()) > 30


@pytest.mark.slow
def test_a_recipe_that_only_just_passes_the_held_out_samples_is_passed_over(chain, tuned):
    (model, _, data), (recipe, _) = chain, tuned
    bound, half = recipe.tuning.best.score - 9, len(data) * Chain.shape[0] // 2

    def harder_when_held_out(expected, got):
        return sqnr(expected.numpy(), got.numpy()) - 6 * (len(got) < half)

    tuning = tune_by_price(model, data, metric=harder_when_held_out, min_metric=bound).tuning
    assert any(bound < one.held_out_score < bound + 6 for one in tuning.candidates)
    assert 2 * tuning.best.held_out_score - tuning.best.score >= bound


@pytest.mark.slow
def test_a_saved_recipe_gives_the_measured_accuracy_in_a_new_process(chain, tmp_path):
    _, module, data = chain
    x = data[0][0].numpy()
    recipe = tune(module, data[1:], validation=[x], max_error=1.0, output=tmp_path / "r.json")
    assert len(recipe.tuning.candidates) == 1, "a baseline that meets the target ends the search"
    itc.save(module, tmp_path / "m.mlir")
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "c.npy", torch.cat([x for (x,) in data[1:]]))
    arguments = "run m.mlir -i x.npy --quantize r.json --calibration c.npy -o y.npy"
    command = [sys.executable, "-m", "itc_mlir.cli.main", *arguments.split()]
    subprocess.run(command, cwd=tmp_path, check=True)
    error = np.abs(np.load(tmp_path / "y.npy") - itc.interpret(module, x)[0]).max()
    assert error == pytest.approx(recipe.tuning.best.held_out_score)


def test_a_rerun_measures_nothing_again(chain, tuned, monkeypatch):
    (model, _, data), (recipe, files) = chain, tuned
    monkeypatch.setattr(entry, "LocalWorker", None)
    assert tune(model, data, min_sqnr=30, **files).tuning == recipe.tuning


@pytest.mark.slow
def test_ctrl_c_keeps_the_best_and_a_rerun_goes_on(chain, tmp_path, monkeypatch, capsys):
    model, _, data = chain
    options = {"output": tmp_path / "r.json", "history": tmp_path / "h.json", "min_metric": -0.02}
    add = entry._Log.add

    def interrupt(log, news):
        add(log, news)
        if len(log.history.candidates) == 2:
            raise KeyboardInterrupt

    def metric(expected, got, inputs):
        assert inputs[0].shape == expected.shape
        return -(expected - got).norm() / expected.norm()

    with monkeypatch.context() as patch:
        patch.setattr(entry._Log, "add", interrupt)
        early = tune(model, data, metric=metric, **options)
    assert early.tuning.interrupted
    assert itc.Recipe.load(options["output"]).rules[0]["float"]
    final = tune(model, data, metric=metric, **options).tuning
    assert final.candidates[:2] == early.tuning.candidates
    assert len(final.candidates) > 2
    assert capsys.readouterr().err.count("baseline: metric") == 1


@pytest.mark.slow
def test_candidates_that_hang_or_crash_are_recorded_and_skipped(chain, monkeypatch):
    _, module, data = chain
    monkeypatch.setattr(entry, "Bench", Unreliable)
    tuning = tune(module, data, min_sqnr=30, candidate_timeout=8).tuning
    failures = [candidate.failure for candidate in tuning.candidates if candidate.failure]
    assert failures == ["it gave no result in 8 s", "its process died"]
    assert tuning.met


@pytest.mark.slow
def test_dask_finishes_the_search_after_losing_a_worker(chain, tmp_path, monkeypatch):
    from distributed import LocalCluster

    _, module, data = chain
    monkeypatch.setattr(entry, "Bench", Mortal)
    monkeypatch.setenv("MORTAL_MARKER", str(tmp_path / "died"))
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    http = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, scheduler_kwargs=http, **local) as cluster:
        recipe = tune(module, data, min_sqnr=30, scheduler=cluster.scheduler_address)
        assert not [name for name in cluster.scheduler.worker_plugins if name.startswith("itc")]
    assert (tmp_path / "died").exists()
    assert recipe.tuning.met
    assert len(recipe.tuning.candidates) > 3
    assert not any(candidate.failure for candidate in recipe.tuning.candidates)


def test_a_missed_target_fails_with_the_best_result(chain, tmp_path, monkeypatch, capsys):
    _, module, data = chain
    monkeypatch.chdir(tmp_path)
    itc.save(module, "m.mlir")
    np.save("c.npy", torch.cat([x for (x,) in data]))
    command = ["tune", "m.mlir", "--calibration=c.npy", "-o", "r.json", "--min-sqnr=90"]
    assert main([*command, "--max-iterations=1", "--html=r.html"]) == 1
    errors = capsys.readouterr().err
    assert "error: missed the target, SQNR (dB) of at least 90" in errors
    assert "limit on iterations" in errors
    assert itc.Recipe.load("r.json") == itc.Recipe("w8a8")
    assert "Accuracy against latency" in Path("r.html").read_text()
    assert main([*command, "--time-budget=1e-6"]) == 1
    assert "ran out of time" in capsys.readouterr().err


def test_a_history_of_version_1_loads():
    history = History.load(Path(__file__).parent / "data" / "history_version_1.json")
    baseline, failed = history.candidates.values()
    assert (baseline.score, baseline.layer_seconds) == (12.5, {"4": 0.001})
    assert (failed.recipe.rules[0]["float"], failed.failure) == (True, "its process died")
    assert [found["4"].effect for found in history.sensitivities.values()] == [0.05]


def test_bad_input_is_named_and_nothing_is_lost(chain, tmp_path):
    _, module, data = chain
    (tmp_path / "notes.json").write_text("[1]")
    for options, message in [
        ({}, "give one target"),
        ({"min_sqnr": 30, "max_error": 1}, "give one target"),
        ({"metric": len}, "go together"),
        ({"metric": lambda a, b: 1 / 0, "min_metric": 1}, "the metric failed: ZeroDivisionError"),
        ({"min_sqnr": float("nan")}, "finite number"),
        ({"min_sqnr": 30, "time_budget": 0}, "time_budget must be"),
        ({"min_sqnr": 30, "candidate_timeout": 0}, "candidate_timeout must be"),
        ({"min_sqnr": 30, "max_iterations": 0}, "max_iterations must be"),
        ({"min_sqnr": 30, "history": tmp_path / "notes.json"}, "not a whole tuning history"),
        ({"min_sqnr": 30, "output": tmp_path / "no" / "r.json"}, "cannot write"),
    ]:
        with pytest.raises(itc.ItcError, match=message):
            tune(module, data, **options)
    assert (tmp_path / "notes.json").read_text() == "[1]"
    with pytest.raises(itc.InputError, match="needs calibration data"):
        itc.tune(module, min_sqnr=30)


def test_the_report_wraps_layer_names_only_after_dots(tmp_path):
    model = torch.nn.Linear(8, 8)
    for name in ("<dense>", "0", "layer", "encoder"):
        model = torch.nn.Sequential(OrderedDict({name: model}))
    comparison = itc.compare(model.eval(), (torch.randn(4, 8),), quantize="w8a8")
    itc.save_report(tmp_path / "report.html", comparison)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<b>1. encoder.<wbr>layer.<wbr>0.<wbr>&lt;dense&gt;</b>" in page
    assert f"<p>{comparison.findings()[0]}</p>" in page, "decimal numbers stay whole"
    assert not any(text in page for text in ("<dense>", "overflow-wrap", "word-break"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_opens_offline_and_markup_stays_text(tuned, tmp_path):
    name = "<img src=x onerror=alert(1)></title><b id=injected>"
    model = torch.nn.Sequential()
    model.add_module(name, torch.nn.Linear(8, 8))
    x = (torch.randn(4, 8),)
    comparison = itc.compare(model.eval(), x, quantize="w8a8")
    page = tmp_path / "report.html"
    itc.save_report(page, comparison, itc.profile(model, x, seconds=0.01), tuned[0])
    flags = [*CHROMIUM_FLAGS.split(), *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert dom.count("<svg") == 4
    assert dom.count("<circle") == 1 + len(tuned[0].tuning.candidates)
    assert "1. &lt;img src=x" in dom
    assert not any(markup in dom for markup in ("<img", "<b id", "<script", "http:", "https:"))


def test_bfloat16_is_among_the_changes_that_are_measured(tuned):
    recipe, _ = tuned
    by_label = {one.label: one for one in recipe.tuning.candidates}
    assert by_label["all with bfloat16"].score > by_label["baseline"].score + 10
