"""Trained models in ONNX Runtime. With `-s`, this prints the figures that the docs give."""

import numpy as np
import pytest
import torch
import transformers
from support.edge_models import Logits
from support.onnx_files import exported, onnx_function

import itc_mlir as itc
from itc_mlir.support.metrics import centred_sqnr
from tools.samples import sentences
from tools.workloads import MAIN

pytestmark = pytest.mark.slow

LLAMA = "HuggingFaceTB/SmolLM2-135M"
CALIBRATED, EVALUATED = 16, 8


def model_and_samples(name):
    if name == "llama":
        ids = transformers.AutoTokenizer.from_pretrained(LLAMA)(" ".join(sentences()[:200]))
        rows = [(row,) for row in torch.tensor([ids["input_ids"]]).split(32, 1)]
        llama = transformers.AutoModelForCausalLM.from_pretrained(LLAMA, dtype=torch.float32)
        return Logits(llama).eval(), rows[:CALIBRATED], rows[CALIBRATED:][:EVALUATED]
    (workload,) = [one for one in MAIN if name in one.name]
    return workload.model(), workload.calibration()[:CALIBRATED], workload.evaluation()[:EVALUATED]


@pytest.mark.parametrize(
    ("name", "preset"), [("resnet", "w8a8"), ("minilm", "w8a8"), ("llama", "w8a16")]
)
def test_accuracy_survives_the_export(name, preset, tmp_path):
    model, calibration, samples = model_and_samples(name)
    with torch.no_grad():
        expected = np.concatenate([model(*sample) for sample in samples])

    def decibels(run):
        return centred_sqnr(expected, np.concatenate([run(*sample)[0] for sample in samples]))

    module = itc.import_torch(model, samples[0])
    in_float = decibels(onnx_function(exported(module, tmp_path), optimized=True))
    itc.quantize(module, preset, calibration)
    ours = decibels(lambda *sample: itc.interpret(module, *sample))
    theirs = decibels(onnx_function(exported(module, tmp_path), optimized=True))
    print(f"{name}: float {in_float:.1f} dB; {preset} {theirs:.1f} dB, and in ITC {ours:.1f} dB")
    assert in_float >= 80
    assert theirs >= ours - 1
