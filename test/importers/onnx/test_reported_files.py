"""Small files of the kinds that people report trouble with."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_models import RNG, agree, build, ints, normal, save

import itc_mlir as itc


def test_nearest_resize_ties(tmp_path):
    """A source coordinate that lies exactly halfway rounds the way that nearest_mode says."""
    text = """g (float[1, 2, 20, 20] x) => (float[1, 2, 6, 6] y) {
        y = Resize <mode = "nearest", coordinate_transformation_mode = "half_pixel",
                    nearest_mode = "round_prefer_ceil"> (x, , , sizes)
    }"""
    agree(save(tmp_path, build(text, sizes=ints(1, 2, 6, 6))), {"x": normal(1, 2, 20, 20)})


def test_empty_past(tmp_path):
    """One compiled decoder takes a past of length 0, and then a longer one."""
    text = """g (float[b, 2, n, 8] x, float[b, 2, p, 8] past_k, float[b, 2, p, 8] past_v)
        => (float[b, 2, n, 8] y, float[b, 2, t, 8] keys, float[b, 2, t, 8] values) {
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        keys = Concat <axis = 2> (past_k, k)
        values = Concat <axis = 2> (past_v, v)
        turned = Transpose <perm = [0, 1, 3, 2]> (keys)
        scores = MatMul(x, turned)
        shares = Softmax(scores)
        y = MatMul(shares, values)
    }"""
    model = build(text, wk=normal(8, 8, scale=0.2), wv=normal(8, 8))
    feeds = [
        {"x": normal(1, 2, n, 8), "past_k": normal(1, 2, p, 8), "past_v": normal(1, 2, p, 8)}
        for n, p in ((3, 0), (1, 3))
    ]
    agree(save(tmp_path, model), *feeds)


def test_if_on_size(tmp_path):
    """An If that compares an input's length takes the right branch on both sides of the bound."""
    text = """g (float[1, n, 4] x) => (float[1, n, 4] y) {
        shape = Shape(x)
        length = Gather(shape, one)
        is_long = Greater(length, bound)
        y = If(is_long) <
            then_branch = long () => (float[1, n, 4] a) { a = MatMul(x, w) },
            else_branch = short () => (float[1, n, 4] b) { b = Tanh(x) }>
    }"""
    model = build(text, one=np.int64(1), bound=np.int64(4), w=normal(4, 4))
    agree(save(tmp_path, model), *({"x": normal(1, n, 4)} for n in (9, 5, 4, 1)))


def test_unsorted_nodes(tmp_path):
    """A file whose casts come after the nodes that read them is sorted and compiled."""
    text = """g (float[b, 8] x) => (float[b, 4] y) {
        product = MatMul(narrow, w)
        active = Relu(product)
        narrow = Cast <to = 10> (x)
        y = Cast <to = 1> (active)
    }"""
    model = build(text, w=normal(8, 4).astype(np.float16))
    agree(save(tmp_path, model), {"x": normal(3, 8)}, floor=50)


def test_loop_counter_with_scan_outputs(tmp_path):
    """A Loop slices one frame by its counter in each round, and stacks its states."""
    text = """g (float[5, 4] x, float[1, 4] start) => (float[1, 4] last, float[5, 1, 4] all) {
        last, all = Loop(count, yes, start) <body = step (int64 i, bool on, float[1, 4] state)
            => (bool still, float[1, 4] next, float[1, 4] kept) {
            from = Unsqueeze(i, first)
            to = Add(from, one)
            frame = Slice(x, from, to, first)
            mixed = Add(state, frame)
            next = Tanh(mixed)
            kept = Identity(next)
            still = Identity(on)
        }>
    }"""
    model = build(text, count=np.int64(5), yes=True, first=ints(0), one=ints(1))
    agree(save(tmp_path, model), {"x": normal(5, 4), "start": normal(1, 4)})


def test_loop_condition_with_scan_outputs(tmp_path):
    """A Loop whose condition compares its counter with a size stacks a result for each round."""
    text = """g (float[n, 4] x, float[4] start) => (float[4] last, float[n, 4] all) {
        shape = Shape(x)
        count = Gather(shape, zero)
        last, all = Loop(count, yes, start) <body = step (int64 i, bool on, float[4] state)
            => (bool still, float[4] next, float[4] kept) {
            row = Gather(x, i)
            mixed = Add(state, row)
            next = Tanh(mixed)
            weight = Cast <to = 1> (i)
            kept = Mul(next, weight)
            after = Add(i, one)
            still = Less(after, count)
        }>
    }"""
    model = build(text, zero=np.int64(0), one=np.int64(1), yes=True)
    agree(save(tmp_path, model), *({"x": normal(n, 4), "start": normal(4)} for n in (5, 2)))


def test_matmul_4_bits(tmp_path):
    """MatMulNBits multiplies by 4-bit weights in blocks, whose zero point is 8 by default."""
    text = """g (float[b, n, 64] x) => (float[b, n, 24] y) {
        y = com.microsoft.MatMulNBits <K = 64, N = 24, bits = 4, block_size = 32> (x, w, scales)
    }"""
    w = RNG.integers(0, 256, (24, 2, 16), np.uint8)
    model = build(text, w=w, scales=normal(48, scale=0.05))
    agree(save(tmp_path, model), {"x": normal(2, 3, 64)}, floor=35)


def test_fused_attention(tmp_path):
    """The fused Attention projects its input, and ignores the keys that a 0/1 mask hides."""
    text = """g (float[b, n, 16] x, int32[b, n] mask) => (float[b, n, 16] y) {
        y = com.microsoft.Attention <num_heads = 2> (x, w, bias, mask)
    }"""
    model = build(text, w=normal(16, 48, scale=0.3), bias=normal(48))
    mask = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    agree(save(tmp_path, model), {"x": normal(2, 5, 16), "mask": mask})


def test_fused_multi_head_attention(tmp_path):
    """MultiHeadAttention adds its packed bias, and attends to keys of another length."""
    text = """g (float[b, n, 16] q, float[b, m, 16] k, float[b, m, 16] v) => (float[b, n, 16] y) {
        y = com.microsoft.MultiHeadAttention <num_heads = 4> (q, k, v, bias)
    }"""
    feed = {"q": normal(2, 3, 16), "k": normal(2, 7, 16), "v": normal(2, 7, 16)}
    agree(save(tmp_path, build(text, bias=normal(48))), feed)


def test_fused_group_query_attention(tmp_path):
    """GroupQueryAttention shares each key head among queries, and appends to the past."""
    text = """g (float[1, n, 64] q, float[1, n, 32] k, float[1, n, 32] v,
        float[1, 2, p, 16] past_k, float[1, 2, p, 16] past_v, int32[1] last, int32 total)
        => (float[1, n, 64] y, float[1, 2, t, 16] keys, float[1, 2, t, 16] values) {
        y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
            (q, k, v, past_k, past_v, last, total)
    }"""
    feed = {"q": normal(1, 1, 64), "k": normal(1, 1, 32), "v": normal(1, 1, 32)}
    feed |= {"past_k": normal(1, 2, 5, 16), "past_v": normal(1, 2, 5, 16)}
    feed |= {"last": np.int32([5]), "total": np.array(6, np.int32)}
    agree(save(tmp_path, build(text)), feed)


def test_fused_skip_layer_norm(tmp_path):
    """SkipLayerNormalization normalizes the sum of its input, the residual and a bias."""
    text = """g (float[b, n, 16] x, float[b, n, 16] skip) => (float[b, n, 16] y) {
        y = com.microsoft.SkipLayerNormalization <epsilon = 0.001> (x, skip, gain, shift, bias)
    }"""
    model = build(text, gain=normal(16), shift=normal(16), bias=normal(16))
    agree(save(tmp_path, model), {"x": normal(2, 3, 16), "skip": normal(2, 3, 16)})


def test_fused_embed_layer_norm(tmp_path):
    """EmbedLayerNormalization normalizes the sum of three tables, and counts the mask's ones."""
    text = """g (int32[b, n] ids, int32[b, n] kinds, int32[b, n] mask)
        => (float[b, n, 16] y, int32[b] lengths) {
        y, lengths = com.microsoft.EmbedLayerNormalization <epsilon = 0.00001>
            (ids, kinds, words, places, segments, gain, shift, mask)
    }"""
    tables = {"words": normal(30, 16), "places": normal(512, 16), "segments": normal(2, 16)}
    model = build(text, gain=normal(16), shift=normal(16), **tables)
    feed = {"ids": RNG.integers(0, 30, (2, 4), np.int32)}
    feed |= {"kinds": np.int32([[0, 0, 1, 1], [0, 1, 0, 0]])}
    feed |= {"mask": np.int32([[1, 1, 1, 1], [1, 1, 0, 0]])}
    agree(save(tmp_path, model), feed)


def test_fused_gelus(tmp_path):
    """BiasGelu is the exact GELU of a sum, and FastGelu is its tanh form."""
    text = """g (float[b, n, 16] x) => (float[b, n, 16] exact, float[b, n, 16] rough) {
        exact = com.microsoft.BiasGelu(x, bias)
        rough = com.microsoft.FastGelu(x, bias)
    }"""
    agree(save(tmp_path, build(text, bias=normal(16))), {"x": normal(2, 3, 16)}, floor=90)


def test_fused_rotary_embedding(tmp_path):
    """The contrib RotaryEmbedding turns the halves of each head by its token's position."""
    text = """g (float[b, n, 32] x, int64[b, n] places) => (float[b, n, 32] y) {
        y = com.microsoft.RotaryEmbedding(x, places, cos, sin)
    }"""
    angles = normal(20, 8, scale=2)
    model = build(text, cos=np.cos(angles), sin=np.sin(angles))
    feed = {"x": normal(2, 3, 32), "places": ints(0, 1, 2, 7, 8, 9).reshape(2, 3)}
    agree(save(tmp_path, model), feed)


def test_fused_rms_norm(tmp_path):
    """SimplifiedLayerNormalization, which is written in the default domain, is an RMS norm."""
    text = """g (float[b, n, 16] x) => (float[b, n, 16] y) {
        y = SimplifiedLayerNormalization <axis = -1, epsilon = 0.001, stash_type = 1> (x, gain)
    }"""
    agree(save(tmp_path, build(text, gain=normal(16))), {"x": normal(2, 3, 16) + 1})


def test_dynamically_quantized_lstm(tmp_path):
    """DynamicQuantizeLSTM is an LSTM with 8-bit weights, within the noise of 8-bit inputs."""
    text = """g (float[n, b, 12] x) => (float[n, 1, b, 8] y, float[1, b, 8] h) {
        y, h = com.microsoft.DynamicQuantizeLSTM <hidden_size = 8>
            (x, w, r, bias, , , , , scale, zero, scale, zero)
    }"""
    w, r = (RNG.integers(-63, 64, (1, rows, 32), np.int8) for rows in (12, 8))
    scale, zero = np.float32([0.006]), np.int8([0])
    model = build(text, w=w, r=r, bias=normal(1, 64, scale=0.2), scale=scale, zero=zero)
    agree(save(tmp_path, model), {"x": normal(6, 2, 12)}, floor=30)


def test_non_max_suppression(tmp_path):
    """NonMaxSuppression keeps the best boxes of each class that overlap little, or none."""
    text = """g (float[1, 30, 4] boxes, float[1, 2, 30] scores) => (int64[k, 3] kept) {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""
    model = build(text, most=ints(20), overlap=np.float32([0.4]), least=np.float32([0.3]))
    corners, scores = RNG.random((1, 30, 2), np.float32), RNG.random((1, 2, 30), np.float32)
    boxes = np.concatenate([corners, corners + 0.6], -1)
    agree(save(tmp_path, model), *({"boxes": boxes, "scores": s} for s in (scores, scores / 10)))


def test_external_data_through_links(tmp_path):
    """A model and its data load when both are links into one folder of blobs."""
    text = "g (float[b, 32] x) => (float[b, 16] y) { y = MatMul(x, w) }"
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    model = build(text, w=normal(32, 16))
    onnx.save(model, snapshot / "m.onnx", save_as_external_data=True, location="m.onnx_data")
    for name, blob in (("m.onnx", "1f0a"), ("m.onnx_data", "77c2")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(Path("..", "..", "blobs", blob))
    agree(snapshot / "m.onnx", {"x": normal(3, 32)})


def test_input_of_unknown_rank(tmp_path):
    """An input that states no shape takes its rank from the example."""
    text = "g (float[] x) => (float[] y) { product = MatMul(x, w) y = Relu(product) }"
    feed = {"x": normal(2, 3, 8)}
    agree(save(tmp_path, build(text, w=normal(8, 4))), feed, example=feed)


def test_slice_bounds_past_the_end(tmp_path):
    """Slice clamps bounds that arrive as inputs to the length of the axis."""
    text = """g (float[2, 10] x, int64[1] start, int64[1] end) => (float[2, k] y) {
        y = Slice(x, start, end, axes)
    }"""
    bounds = ((2, 6), (7, 25), (-3, 2**63 - 1))
    feeds = [{"x": normal(2, 10), "start": ints(a), "end": ints(b)} for a, b in bounds]
    agree(save(tmp_path, build(text, axes=ints(1))), *feeds)


def test_sequence_of_known_length(tmp_path):
    """A sequence that only carries the pieces of a split compiles as those tensors."""
    text = """g (float[b, 4, 2] x) => (float[b, 4] y) {
        pieces = SplitToSequence <axis = 2, keepdims = 0> (x)
        even = SequenceAt(pieces, zero)
        odd = SequenceAt(pieces, one)
        y = Sub(even, odd)
    }"""
    agree(save(tmp_path, build(text, zero=np.int64(0), one=np.int64(1))), {"x": normal(3, 4, 2)})


def test_length_from_durations(tmp_path):
    """A Range whose end is a sum of predicted durations gives that many frames."""
    text = """g (float[n] durations) => (float[t, n] reached) {
        whole = Ceil(durations)
        ends = CumSum(whole, zero)
        sum = ReduceSum <keepdims = 0> (whole)
        count = Cast <to = 7> (sum)
        frames = Range(zero, count, one)
        times = Cast <to = 1> (frames)
        column = Unsqueeze(times, last)
        before = Less(column, ends)
        reached = Cast <to = 1> (before)
    }"""
    model = build(text, zero=np.int64(0), one=np.int64(1), last=ints(1))
    agree(save(tmp_path, model), *({"durations": abs(normal(n, scale=3))} for n in (4, 6)))


def test_quantized_fused_attention(tmp_path):
    """QAttention, from a file that was optimized and then quantized, is attention in 8 bits."""
    text = """g (float[b, n, 16] x) => (float[b, n, 16] y) {
        codes, step, zero = DynamicQuantizeLinear(x)
        y = com.microsoft.QAttention <num_heads = 2> (codes, w, bias, step, scale, , zero, middle)
    }"""
    w = RNG.integers(-63, 64, (16, 48), np.int8)
    model = build(text, w=w, bias=normal(48), scale=np.float32(0.006), middle=np.int8(0))
    agree(save(tmp_path, model), {"x": normal(2, 5, 16)}, floor=35)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_dynamic_range_keeps_a_nan(tmp_path, fault):
    text = """g (float[b, 16] x) => (float[b, 8] y) {
        codes, step, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(codes, w, zero)
        floats = Cast <to = 1> (sums)
        y = Mul(floats, step)
    }"""
    path, x = save(tmp_path, build(text, w=RNG.integers(-63, 64, (16, 8), np.int8))), normal(3, 16)
    fast, x[1, 2] = agree(path, {"x": x}), fault
    for result in fast(x), itc.interpret(itc.import_onnx(path), x):
        assert not np.isfinite(result).any()


def test_one_name_for_two_sizes(tmp_path):
    """Axes that share a name, but that no node ties, may have different sizes."""
    text = """g (float[b, n, 8] query, float[b, n, 8] memory) => (float[b, n, 8] y) {
        turned = Transpose <perm = [0, 2, 1]> (memory)
        scores = MatMul(query, turned)
        shares = Softmax(scores)
        y = MatMul(shares, memory)
    }"""
    feed = {"query": normal(1, 2, 8), "memory": normal(1, 7, 8)}
    agree(save(tmp_path, build(text)), feed, example=feed)


@pytest.mark.parametrize("location", ["link", "../outside.data", "absolute"])
def test_external_data_elsewhere_is_refused(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    model = build("g (float[b, 32] x) => (float[b, 16] y) { y = MatMul(x, w) }", w=normal(32, 16))
    (outside := tmp_path / "outside.data").write_bytes(model.graph.initializer[0].raw_data)
    (folder / "link").symlink_to(outside)
    onnx.external_data_helper.set_external_data(
        model.graph.initializer[0], str(outside) if location == "absolute" else location
    )
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(itc.FormatError):
        itc.import_onnx(folder / "m.onnx")


def test_a_cycle_and_a_missing_rank_are_named(tmp_path):
    cycle = "g (float[2] x) => (float[2] y) { y = Add(x, z) z = Relu(y) }"
    with pytest.raises(itc.FormatError, match="cycle"):
        itc.import_onnx(save(tmp_path, build(cycle)))
    with pytest.raises(itc.InputError, match="input x states no shape"):
        itc.import_onnx(save(tmp_path, build("g (float[] x) => (float[] y) { y = Relu(x) }")))
