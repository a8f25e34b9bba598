"""Runs in AIMET's own environment: `aimet_peer.py JOBS`, where JOBS is a JSON list.

A job names a float ONNX `graph`, its `inputs` and where to save the `result` of AIMET's simulation.
It either has encodings to `load`, or calibrates and then writes encodings of a `version`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
from aimet_onnx import QuantizationSimModel
from aimet_onnx.quantsim import load_encodings_to_sim, set_blockwise_quantization_for_weights

for job in json.loads(sys.argv[1]):
    graph, inputs = Path(job["graph"]), dict(np.load(job["inputs"]))
    sim = QuantizationSimModel(onnx.load(graph), dummy_input=inputs, **job.get("settings", {}))
    if "block" in job:
        set_blockwise_quantization_for_weights(sim, "Gemm", 4, True, job["block"])
    if "load" in job:
        load_encodings_to_sim(sim, job["load"], strict=False)
    else:
        sim.compute_encodings([inputs])
        # The simulation adds biases in float, so encodings of them would describe another model.
        options = {"export_model": False, "export_int32_bias": False}
        sim.export(str(graph.parent), "theirs", encoding_version=job["version"], **options)
    np.save(job["result"], sim.session.run(None, inputs)[0])
