"""The passes for NPUs on whole models. Their lit tests show what they rewrite."""

import numpy as np
import pytest
import torch
from support.edge_models import (
    PLAIN,
    eager,
    example,
    float_module,
    model_and_data,
    quantized_module,
    result_of,
)
from support.graphs import op_counts
from support.onnx_files import exported, op_types, run_onnx

import itc_mlir as itc
from itc_mlir.dialects import itc as ops
from itc_mlir.support.metrics import sqnr
from itc_mlir.transforms.handover.graph import Graph

ATTENTION = "model.layers.0.self_attn"


def test_l2_norm_replaces_the_norms_that_epsilon_does_not_touch(tmp_path):
    np.save(tmp_path / "ids.npy", torch.cat([ids for (ids,) in model_and_data("llama")[1]]))
    module = float_module("llama")
    # The first norm reads the embedding, which is the smallest of their inputs.
    with pytest.warns(UserWarning, match=r"layers\.0\.input_layernorm .* would grow") as caught:
        itc.run_pipeline(module, f'rms-norm-to-l2{{data="{tmp_path}/ids.npy" tolerance=0.00002}}')
    assert len(caught) == 1
    path = exported(module, tmp_path)
    assert op_types(path).count("LpNormalization") == 4
    for got in (run_onnx(path, *example("llama"))[0], result_of(module, "llama")):
        assert sqnr(eager("llama"), got) > 90


@pytest.mark.filterwarnings("error:.*keeps its scale")
@pytest.mark.parametrize("preset", [None, "w8a16", "w4a8"])
def test_folding_the_attention_scale_keeps_the_results(preset):
    module = quantized_module("llama", preset) if preset else float_module("llama")
    before = result_of(module, "llama")
    itc.run_pipeline(module, "fold-attention-scale")
    scales = [op.scale.value.data for op in module.walk() if isinstance(op, ops.AttentionOp)]
    assert scales == [1, 1]
    assert sqnr(before, result_of(module, "llama")) > 90


@pytest.mark.filterwarnings("error:.*keeps its scale")
def test_folding_rescales_the_ranges_recorded_before():
    module = quantized_module("llama", "w8a8", PLAIN)
    ranges = {
        f"{ATTENTION}.q_proj": {"output": [-4, 4]},
        f"{ATTENTION}.k_proj": {"output": [-4, 4]},
        f"{ATTENTION}.qk_bmm": {"input": [-5, 5], "input2": [-5, 5], "output": [-20, 20]},
    }
    itc.override_ranges(module, ranges, bits=8)
    before, expected = Graph(module).by_name().activations, result_of(module, "llama")
    itc.run_pipeline(module, "fold-attention-scale")
    after = Graph(module).by_name().activations
    factors = {name: float(after[name].scale / before[name].scale) for name in before}
    assert factors[f"{ATTENTION}.q_proj/linear_output"] == 0.25
    assert factors[f"{ATTENTION}/matmul_output"] == 0.25
    assert factors[f"{ATTENTION}.k_proj/linear_output"] == 1
    np.testing.assert_array_equal(result_of(module, "llama"), expected)


def test_split_linears_have_one_scale_each(tmp_path):
    module = quantized_module("llama", "w8a16")
    before = result_of(module, "llama")
    itc.run_pipeline(module, "split-per-channel-linear")
    weights = Graph(module).by_name().parameters
    assert len(weights) == 15 and not any(one.scale.ndim for one in weights.values())
    assert weights.keys() <= model_and_data("llama")[0].state_dict().keys()
    assert sqnr(before, run_onnx(exported(module, tmp_path), *example("llama"))[0]) > 60


@pytest.mark.parametrize("preset", ["w8a8", "w8a8-dynamic"])
@pytest.mark.parametrize("name", ["cnn", "llama"])
def test_removing_quantization(name, preset):
    module = quantized_module(name, preset)
    quantized = sqnr(eager(name), result_of(module, name))
    lowered = module.clone()
    itc.run_pipeline(module, "remove-quantization")
    assert not [kind for kind in op_counts(module) if "quantize" in kind]
    assert sqnr(eager(name), result_of(module, name)) > quantized
    with pytest.raises(itc.InputError, match="already lowered"):
        itc.run_pipeline(lowered, "lower-quantization,remove-quantization")
