"""The patterns fire on the graphs that real architectures export."""

import numpy as np
import pytest
import torch
import transformers
from support.graphs import op_counts
from support.hard_cases import Net

import itc_mlir as itc
from itc_mlir.dialects.itc import AttentionOp
from itc_mlir.dialects.types import shape_of

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 50}
ENCODER = {"attention": 1, "gelu": 1, "linear": 4}
MODELS = {
    "bert": ({"intermediate_size": 48}, ENCODER),
    "distilbert": ({"hidden_dim": 48}, ENCODER),
    "gpt2": ({"use_cache": False}, ENCODER),
    "vit": ({"intermediate_size": 48, "image_size": 16, "patch_size": 8}, ENCODER),
    "llama": (
        {"intermediate_size": 48, "num_key_value_heads": 2, "use_cache": False},
        {"attention": 1, "rotary": 2, "rms_norm": 3, "linear": 5, "broadcast": 0},
    ),
    "t5": (
        {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 1, "use_cache": False},
        {"attention": 3, "rms_norm": 7, "linear": 11},
    ),
}


def example(name):
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 16, 16)}
    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    inputs = {"input_ids": torch.randint(50, (2, 7)), "attention_mask": mask}
    return inputs | ({"decoder_input_ids": torch.randint(50, (2, 5))} if name == "t5" else {})


@pytest.mark.parametrize("attention", ["eager", pytest.param("sdpa", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_patterns_are_recognized(name, attention):
    torch.manual_seed(0)
    settings, expected = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **SIZES, **settings)
    inner = transformers.AutoModel.from_config(config, attn_implementation=attention)
    for weight in inner.parameters():
        weight += torch.randn_like(weight) / 10
    inputs = example(name)
    model = Net(lambda m, *x: m.inner(**dict(zip(inputs, x, strict=True)))[0], inner=inner).eval()
    module = itc.import_torch(model, tuple(inputs.values()))

    itc.run_pipeline(module, "default-pipeline")

    counts = op_counts(module)
    assert {kind: counts[kind] for kind in expected} == expected
    assert counts["softmax"] == counts["matmul"] == 0
    if "bert" in name:
        (mask,) = (op.mask for op in module.walk() if isinstance(op, AttentionOp))
        assert shape_of(mask) == (2, 1, 1, 7)
    (result,) = itc.interpret(module, *inputs.values())
    np.testing.assert_allclose(result, model(*inputs.values()), rtol=1e-4, atol=1e-4)
