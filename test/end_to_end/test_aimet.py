"""AIMET itself reads ITC's encodings, and ITC reads AIMET's. Run by `make test-aimet`."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.edge_models import PLAIN, eager, example, float_module, quantized_module, result_of
from support.onnx_files import exported

import itc_mlir as itc
from itc_mlir.dialects.module import input_names
from itc_mlir.support.metrics import sqnr

PYTHON = os.environ.get("AIMET_PYTHON")
PEER = Path(__file__).parents[1] / "support" / "aimet_peer.py"
VERSIONS = ("0.6.1", "1.0.0", "2.0.0")
ON_HTP = {"activation_type": "int16", "config_file": "htp_v79"}
"""AIMET's rules for that NPU treat an RMS norm as one op, as ITC does."""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="AIMET_PYTHON is not set")]


def simulate(name, graph, **job):
    inputs, result = graph.with_suffix(".npz"), graph.with_suffix(".npy")
    np.savez(inputs, **dict(zip(input_names(float_module(name)), example(name), strict=True)))
    job = json.dumps([job | {"graph": graph, "inputs": inputs, "result": result}], default=str)
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    run = subprocess.run([PYTHON, PEER, job], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
    return np.load(result)


def assert_match(name, ours, theirs):
    """Far closer to each other than to the float model, so both did quantize, and alike."""
    print(f"SQNR {sqnr(theirs, ours):.1f} dB, and {sqnr(eager(name), ours):.1f} against float")
    assert sqnr(theirs, ours) >= sqnr(eager(name), ours) + 20


@pytest.mark.parametrize(
    ("name", "recipe", "version"),
    [
        *(("cnn", ["w8a8"], version) for version in VERSIONS),
        ("llama", ["w8a16", PLAIN], "1.0.0"),
        ("llama", ["w8a16"], "2.0.0"),
        ("llama", ["w4a8"], "1.0.0"),
    ],
)
def test_aimet_loads_our_encodings(name, recipe, version, tmp_path):
    module = quantized_module(name, *recipe)
    graph = exported(module, tmp_path, "aimet", version=version)
    theirs = simulate(name, graph, load=graph.with_suffix(".encodings"))
    assert_match(name, result_of(module, name), theirs)


@pytest.mark.parametrize(
    ("name", "job"),
    [
        *(("cnn", {"version": version}) for version in VERSIONS),
        ("llama", {"version": "1.0.0", "settings": ON_HTP}),
        ("llama", {"version": "2.0.0", "settings": ON_HTP, "block": 16}),
    ],
)
def test_we_load_aimets_encodings(name, job, tmp_path):
    module = float_module(name)
    theirs = simulate(name, exported(module, tmp_path), **job)
    itc.apply_encodings(module, tmp_path / "theirs.encodings")
    assert_match(name, result_of(module, name), theirs)
