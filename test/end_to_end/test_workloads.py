import json
import os
import subprocess
import sys

import pytest
import torch
from support.paths import PATHS

from tools.workloads import MAIN

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", ["itc", "native"])
@pytest.mark.parametrize("workload", MAIN, ids=lambda workload: workload.name)
def test_float32_reaches_80_db(workload, path):
    model, inputs = workload.model(), workload.evaluation()[0]
    (got,) = PATHS[path](model, inputs)
    assert workload.quality([inputs], model(*inputs), torch.tensor(got))["sqnr_db"] >= 80


def run_module(root, *arguments, **environment):
    command = [sys.executable, "-m", *arguments]
    return subprocess.check_output(command, cwd=root, env=os.environ | environment, text=True)


def test_demo_recognizes_the_cat(pytestconfig):
    assert "tabby" in run_module(pytestconfig.rootpath, "examples.demo")


def test_demo_says_when_it_cannot_download(pytestconfig, tmp_path):
    offline = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    output = run_module(pytestconfig.rootpath, "examples.demo", **offline)
    assert "cannot be downloaded" in output
    assert "dB centred SQNR" in output


def test_benchmark_reports_the_ratio_of_its_latencies(pytestconfig, tmp_path):
    pytest.importorskip("psutil")
    options = "-w mobilenetv2 -p fp32 -e itc eager --seconds 0.1 --memory --json"
    run_module(pytestconfig.rootpath, "tools.benchmark", *options.split(), str(tmp_path / "r.json"))
    (race,) = json.loads((tmp_path / "r.json").read_text())["races"]
    ours, eager = race["engines"]["itc"], race["engines"]["eager"]
    assert race["speedup"] == pytest.approx(eager["latency_ms"] / ours["latency_ms"])
    assert ours["memory_mb"] > 14  # Its weights alone.
