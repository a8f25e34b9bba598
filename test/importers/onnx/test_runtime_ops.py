"""ONNX Runtime's own ops, in the forms that its tools write."""

import ml_dtypes
import numpy as np
import pytest
from support.onnx_models import RNG, agree, ints, normal, one_node, save


def check(folder, op, inputs, feeds, outputs=1, floor=80, **attributes):
    model = one_node(f"com.microsoft.{op}", inputs, feeds, outputs, **attributes)
    return agree(save(folder, model), *feeds, floor=floor)


def tables(half):
    angles = normal(40, half, scale=2)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


@pytest.mark.parametrize("causal", [0, 1])
def test_attention_with_a_past(tmp_path, causal):
    inputs = {
        "x": ["b", "n", 16],
        "w": normal(16, 48, scale=0.3),
        "bias": normal(48),
        "mask": ["b", "t"],
        "past": [2, "b", 2, "p", 8],
    }
    feeds = [
        {
            "x": normal(2, n, 16),
            "mask": np.int32(np.arange(n + p) != [[9], [1]]),
            "past": normal(2, 2, 2, p, 8),
        }
        for n, p in ((4, 0), (1, 4), (3, 2))
    ]
    check(tmp_path, "Attention", inputs, feeds, 2, num_heads=2, unidirectional=causal)


@pytest.mark.parametrize(
    "mask", [np.int32([3, 5]), np.int32([4, 5, 1, 2]), np.tri(5, dtype=np.int32)[None].repeat(2, 0)]
)
def test_the_masks_of_attention(tmp_path, mask):
    inputs = {
        "x": [2, 5, 16],
        "w": normal(16, 40, scale=0.3),
        "bias": normal(40),
        "mask": [*mask.shape],
        "_": None,
        "added": normal(1, 2, 5, 5),
    }
    feeds = [{"x": normal(2, 5, 16), "mask": mask}]
    check(
        tmp_path, "Attention", inputs, feeds, num_heads=2, qkv_hidden_sizes=[16, 16, 8], scale=0.2
    )


def test_multi_head_attention_with_a_past(tmp_path):
    inputs = {x: ["b", "n", 16] for x in "qkv"} | {"bias": normal(48), "_": None, "__": None}
    inputs |= {x: ["b", 4, "p", 4] for x in ("keys", "values")}
    feeds = [
        {x: normal(2, n, 16) for x in "qkv"} | {x: normal(2, 4, p, 4) for x in ("keys", "values")}
        for n, p in ((3, 0), (1, 3), (2, 4))
    ]
    check(tmp_path, "MultiHeadAttention", inputs, feeds, 3, num_heads=4, unidirectional=1)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_rotary": 1}, {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3}],
)
def test_group_query_attention(tmp_path, options):
    inputs = {"qkv": ["b", "n", 128], "_": None, "__": None} | {
        x: ["b", 2, "p", 16] for x in ("keys", "values")
    }
    inputs |= {"lasts": ["b"], "total": []} | (tables(8) if options else {})
    calls = ((5, 0, [4, 4]), (1, 5, [5, 3]), (3, 4, [6]), (1, 12, [6, 2]))
    feeds = [
        {"qkv": normal(len(lasts), n, 128)}
        | {x: normal(len(lasts), 2, p, 16) for x in ("keys", "values")}
        | {"lasts": np.int32(lasts), "total": np.array(max(lasts) + 1, np.int32)}
        for n, p, lasts in calls
    ]
    check(tmp_path, "GroupQueryAttention", inputs, feeds, 3, num_heads=4, kv_num_heads=2, **options)


@pytest.mark.parametrize(
    "options", [{"interleaved": 1}, {"num_heads": 1, "rotary_embedding_dim": 16}]
)
def test_rotary_embedding_from_one_offset(tmp_path, options):
    inputs = {"x": ["b", "n", 32], "first": [1]} | tables(8)
    check(
        tmp_path, "RotaryEmbedding", inputs, [{"x": normal(2, 3, 32), "first": ints(4)}], **options
    )


@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(4, 16, "packed"), (4, 128, None), (4, 32, "float"), (8, 32, "packed")],
)
def test_few_bits_keep_the_inputs_precision(tmp_path, bits, block, zeros):
    blocks = -(-200 // block)
    inputs = {
        "x": ["n", 200],
        "w": RNG.integers(0, 256, (24, blocks, block * bits // 8), np.uint8),
        "scales": normal(24 * blocks, scale=0.05),
    }
    packed = RNG.integers(0, 256, 24 * -(-blocks * bits // 8), np.uint8)
    inputs |= (
        {"zeros": packed if zeros == "packed" else normal(24 * blocks) + 8}
        if zeros
        else {"_": None}
    )
    inputs |= {"__": None, "bias": normal(24)}
    feeds = [{"x": normal(n, 200)} for n in (1, 19)]
    fast = check(tmp_path, "MatMulNBits", inputs, feeds, K=200, N=24, bits=bits, block_size=block)
    held = {
        digest: x.nbytes
        for digest, x in zip(
            fast.executable.program.digests, fast.executable.program.constants, strict=True
        )
    }
    assert max(held.values()) < 32 * 256 * (bits + 2.5) / 8


@pytest.mark.parametrize(
    ("dtype", "bits"), [(np.uint8, 4), (np.uint8, 8), (ml_dtypes.int4, 4), (ml_dtypes.uint4, 4)]
)
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_from_a_quantized_table(tmp_path, dtype, bits, has_zeros):
    each = 8 // bits if dtype == np.uint8 else 1
    table, zeros = (
        RNG.integers(0, 256, (9, n // each)).astype(np.uint8).astype(dtype) for n in (64, 4)
    )
    inputs = {"table": table, "ids": ["b", "n"], "scales": normal(9, 4)} | (
        {"zeros": zeros} if has_zeros else {}
    )
    check(
        tmp_path,
        "GatherBlockQuantized",
        inputs,
        [{"ids": ints(0, 8, -2, 3).reshape(2, 2)}],
        block_size=16,
        bits=bits,
    )


def test_dynamically_quantized_product(tmp_path):
    inputs = {
        "x": ["n", 32],
        "w": RNG.integers(-60, 60, (32, 8), np.int8),
        "scale": abs(normal(8)),
        "_": None,
        "bias": normal(8),
    }
    check(tmp_path, "DynamicQuantizeMatMul", inputs, [{"x": normal(5, 32)}])


def test_fused_layers(tmp_path):
    x = [{"x": normal(2, 4, 6, 6)}]
    check(tmp_path, "QuickGelu", {"x": [2, 4, 6, 6]}, x)
    check(
        tmp_path,
        "FusedMatMul",
        {"x": [2, 4, 6, 6], "w": normal(3, 6)},
        x,
        alpha=0.5,
        transA=1,
        transB=1,
    )
    conv = {"x": [2, 4, 6, 6], "w": normal(4, 4, 3, 3), "b": normal(4), "z": normal(2, 4, 6, 6)}
    check(
        tmp_path,
        "FusedConv",
        conv,
        x,
        pads=[1] * 4,
        activation="Clip",
        activation_params=[0.0, 6.0],
    )
    check(
        tmp_path,
        "FusedGemm",
        {"x": [3, 5], "w": normal(5, 2)},
        [{"x": normal(3, 5)}],
        activation="Relu",
    )
    skip = {"x": ["b", "n", 8], "skip": ["b", "n", 8], "gain": normal(8)}
    check(
        tmp_path,
        "SkipSimplifiedLayerNormalization",
        skip,
        [{x: normal(2, 3, 8) for x in ("x", "skip")}],
    )
