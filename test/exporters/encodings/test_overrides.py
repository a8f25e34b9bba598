import pytest
from support.edge_models import PLAIN, float_module, quantized_module

import itc_mlir as itc
from itc_mlir.transforms.handover.graph import Graph

LAYER = "model.layers.0"


def grids(module):
    return {
        name: (one.bits, pytest.approx(float(one.scale), rel=1e-6), int(one.zero_point))
        for name, one in Graph(module).by_name().activations.items()
    }


def test_ranges_replace_calibrated_ones_and_keep_their_width():
    module = quantized_module("llama", "w8a8-mixed", PLAIN)
    before = grids(module)
    ranges = {
        f"{LAYER}.input_layernorm": {"output": [-1, 3]},
        f"{LAYER}.mlp.w2": {"input": [0.5, 2], "output": [-9, 9]},
        # The output projection reads this through a transpose and a reshape.
        f"{LAYER}.self_attn.pv_bmm": {"output": [-2, -0.5]},
        "model.layers.7.mlp.w2": {"input": [0, 1]},
    }
    with pytest.warns(UserWarning, match="model.layers.7.mlp.w2"):
        report = itc.override_ranges(module, ranges, {"mlp.w2": "mlp.down_proj", "w": "x"})
    after = grids(module)
    assert [after[name] for name in report.applied] == [
        (8, 4 / 255, 64),
        (8, 2 / 255, 255),
        (16, 2 / 65535, 0),
    ]
    assert after.keys() == before.keys() == {*report.applied, *report.calibrated}
    assert all(after[name][::2] == before[name][::2] for name in report.calibrated)
    assert report.unmatched == ["input 0 of model.layers.7.mlp.w2"]
    assert report.unused == [f"output 0 of {LAYER}.mlp.w2"]
    assert f"{LAYER}.self_attn/softmax_output" in report.without_range
    assert "match nothing: input 0 of model.layers.7.mlp.w2" in str(report)


def test_bits_quantizes_what_was_float():
    module = float_module("llama")
    ranges = {
        f"{LAYER}.self_attn.v_proj": {"output": [-1, 3]},
        f"{LAYER}.self_attn.qk_bmm": {"input2": [0, 2], "output": [-4, 0]},
        f"{LAYER}.mlp.act_fn": {"input2": [0, 1]},
    }
    report = itc.override_ranges(module, ranges, bits=8)
    assert not report.unmatched + report.unused
    after, graph = grids(module), Graph(module)

    def read_by(node, position):
        (op,) = [op for op, name in graph.names.nodes.items() if name == f"{LAYER}.{node}"]
        return after[graph.names.tensors[op.operands[position]]]

    assert read_by("self_attn/matmul", 1) == (8, 2 / 255, 0)
    assert read_by("self_attn/matmul_1", 1) == (8, 4 / 255, 64)
    assert after[f"{LAYER}.self_attn/matmul_output"] == (8, 4 / 255, 255)
    assert after[f"{LAYER}.mlp.act_fn/sigmoid_output"] == (8, 1 / 255, 0)


def test_a_symmetric_tensor_stays_symmetric():
    module = quantized_module("cnn", "w8a8", PLAIN | {"symmetric": True})
    itc.override_ranges(module, {"stem": {"input": [-1, 3]}})
    assert grids(module)["image"] == (8, 3 / 127, 128)


def test_a_range_from_before_a_folded_batch_norm_matches_nothing():
    with pytest.warns(UserWarning, match="blocks.0.conv"):
        report = itc.override_ranges(
            float_module("cnn"), {"blocks.0.conv": {"output": [0, 1]}}, bits=8
        )
    assert not report.applied


def test_an_equalized_tensor_is_refused():
    module = quantized_module("cnn")
    before = str(module)
    with pytest.raises(itc.UnsupportedError, match=r"input 0 of stem cannot apply(.|\n)*equalize"):
        itc.override_ranges(module, {"stem": {"input": [-1, 3]}})
    assert str(module) == before
