"""Empty tensors, ties, padding and branches, where ONNX Runtime's answer is the right one."""

from itertools import product

import numpy as np
import pytest
from support.onnx_models import RNG, agree, build, ints, normal, one_node, reference, save

import itc_mlir as itc

NUMBERS = {name: np.int64(n) for name, n in {"zero": 0, "one": 1, "four": 4}.items()}
LISTS = {"first": ints(0), "second": ints(1), "fifth": ints(4), "end": ints(2**63 - 1)}


def saved(folder, text, opset=17, **weights):
    named = {name: x for name, x in (NUMBERS | LISTS).items() if name in text}
    return save(folder, build(text, opset, **named, **weights))


def interpreted_alike(path, *feeds):
    module = itc.import_onnx(path)
    for feed in feeds:
        for got, expected in zip(
            itc.interpret(module, *feed.values()), reference(path, feed), strict=True
        ):
            np.testing.assert_allclose(got, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("window", [-1, 1, 2])
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_padded_first_prompt(tmp_path, window, outputs):
    angles = normal(40, 8, scale=2)
    inputs = {"qkv": ["b", "n", 128]} | dict.fromkeys(["_", "__", "___", "____"])
    inputs |= {"lasts": ["b"], "total": [], "cos": np.cos(angles), "sin": np.sin(angles)}
    inputs |= {"positions": ["b", "n"]}
    feed = {"qkv": normal(3, 6, 128), "lasts": np.int32([5, 1, 3]), "total": np.array(6, np.int32)}
    feed |= {"positions": RNG.integers(0, 20, (3, 6))}
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": window}
    model = one_node("com.microsoft.GroupQueryAttention", inputs, [feed], outputs, **options)
    agree(save(tmp_path, model), feed)


def test_causal_attention_to_keys_of_another_length(tmp_path):
    inputs = {"q": [1, "n", 16], "k": [1, "m", 16], "v": [1, "m", 16]}
    feeds = [
        {"q": normal(1, n, 16), "k": normal(1, m, 16), "v": normal(1, m, 16)}
        for n, m in ((2, 5), (1, 4), (3, 3), (5, 2), (4, 7))
    ]
    options = {"num_heads": 2, "unidirectional": 1}
    model = one_node("com.microsoft.MultiHeadAttention", inputs, feeds, **options)
    agree(save(tmp_path, model), *feeds)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "half_pixel_symmetric"])
def test_nearest_positions_are_found_in_float32(tmp_path, rounding, coordinates):
    text = f"""g (float[n] x, float[m] other) => (float[m] y) {{
        sizes = Shape(other)
        y = Resize <nearest_mode = "{rounding}", coordinate_transformation_mode = "{coordinates}">
            (x, , , sizes)
    }}"""
    fast = itc.compile(itc.import_onnx(path := saved(tmp_path, text, 19)))
    for n, m in product((2, 14, 20, 26, 30, 224), (4, 6, 22, 41, 46, 100)):
        feed = {"x": np.arange(n, dtype=np.float32), "other": normal(m)}
        np.testing.assert_array_equal(fast(**feed), reference(path, feed)[0], f"{n} to {m}")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("length", "given"), [(5, [5]), ("n", [5, 9, 10, 23])])
def test_a_resize_that_keeps_the_shape_copies(tmp_path, mode, length, given):
    text = (
        f'g (float[2, {length}] x) => (float[2, k] y) {{ y = Resize <mode = "{mode}"> (x, , s) }}'
    )
    path = saved(tmp_path, text, s=np.float32([1, 1.1]))
    interpreted_alike(path, *({"x": normal(2, n)} for n in given))


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_region_without_width_gives_zeros(tmp_path, mode):
    text = f"""g (float[1, 2, 6, 6] x, float[3, 4] boxes) => (float[3, 2, 2, 2] y) {{
        y = RoiAlign <output_height = 2, output_width = 2, mode = "{mode}"> (x, boxes, images)
    }}"""
    feed = {
        "x": normal(1, 2, 6, 6),
        "boxes": np.float32([[5, 1, 5, 4], [1, 1, 4, 5], [1, 3, 4, 3]]),
    }
    agree(saved(tmp_path, text, images=ints(0, 0, 0)), feed)


def test_a_slice_of_one_element_does_not_wrap_around(tmp_path):
    text = "g (float[5] x, int64[1] i) => (float[k] y) { j = Add(i, second) y = Slice(x, i, j) }"
    fast = agree(saved(tmp_path, text), *({"x": normal(5), "i": ints(i)} for i in (0, 4, -2, -5)))
    with pytest.raises(itc.ExecutionError, match="runs from -1 to 0"):
        fast(normal(5), ints(-1))


@pytest.mark.parametrize(("start", "step"), [(-4, -1), (-4, -2), (-1, -1), (-(2**63), -1)])
def test_a_backward_slice_that_starts_before_its_axis(tmp_path, start, step):
    text = "g (float[n] x) => (float[k] y) { y = Slice(x, start, stop, first, step) }"
    path = saved(tmp_path, text, start=ints(start), stop=ints(1 - 2**63), step=ints(step))
    agree(path, *({"x": normal(n)} for n in (1, 2, 4, 9)))


@pytest.mark.parametrize("limit", ["four", ""])
def test_the_body_ends_a_loop_that_has_no_condition(tmp_path, limit):
    text = f"""g (float[1] x) => (float[1] last, float[k, 1] all) {{
        last, all = Loop("{limit}", "", x) <body = step (int64 i, bool on, float[1] old)
            => (bool still, float[1] next, float[1] kept) {{
            next = Add(old, old)
            kept = Neg(next)
            still = Less(i, one)
        }}>
    }}"""
    agree(saved(tmp_path, text), {"x": normal(1)})


@pytest.mark.parametrize("example", [None, 2, 9])
@pytest.mark.parametrize(
    "long",
    [
        "a = Slice(x, fifth, end, first)",
        "u = Unsqueeze(x, axes) v = Conv(u, w) r = Relu(v) a = Squeeze(r, axes)",
    ],
)
def test_a_branch_needs_its_sizes_only_when_it_is_taken(tmp_path, long, example):
    text = f"""g (float[n, 4] x) => (float[k, 4] y) {{
        shape = Shape(x)
        rows = Gather(shape, zero)
        is_long = Greater(rows, four)
        y = If(is_long) <
            then_branch = long () => (float[p, 4] a) {{ {long} }},
            else_branch = short () => (float[q, 4] b) {{ b = Identity(x) }}>
    }}"""
    path = saved(tmp_path, text, axes=ints(0, 1), w=normal(1, 1, 5, 1))
    feeds = [{"x": normal(n, 4)} for n in (2, 1, 4, 5, 40)]
    agree(path, *feeds, example=example and {"x": normal(example, 4)})


def test_a_branch_that_is_taken_checks_its_sizes(tmp_path):
    text = """g (float[1, 8, n] x, bool c) => (float[1, 8, k] y) {
        y = If(c) <
            then_branch = yes () => (float[1, 8, p] a) { h = Conv(x, w) a = Conv(h, w) },
            else_branch = no () => (float[1, 8, q] b) { b = Neg(x) }>
    }"""
    path = saved(tmp_path, text, w=normal(8, 8, 5))
    feeds = [{"x": normal(1, 8, n), "c": np.array(n > 8)} for n in (1, 8, 9, 30)]
    fast, module = agree(path, *feeds), itc.import_onnx(path)
    for run in fast, lambda *inputs: itc.interpret(module, *inputs):
        with pytest.raises(itc.ExecutionError, match="at least 9"):
            run(normal(1, 8, 8), np.array(True))


def test_a_merged_decoder(tmp_path):
    def attention(n):
        return f"""turned{n} = Transpose <perm = [0, 2, 1]> (keys{n})
            scores{n} = MatMul(x, turned{n})
            rows{n} = Unsqueeze(mask, second)
            masked{n} = Add(scores{n}, rows{n})
            shares{n} = Softmax(masked{n})
            y{n} = MatMul(shares{n}, keys{n})"""

    text = f"""g (float[b, n, 8] x, float[b, total] mask, float[b, p, 8] past, bool[1] use_cache)
        => (float[b, n, 8] y, float[b, t, 8] keys) {{
        y, keys = If(use_cache) <
            then_branch = later () => (float[b, n, 8] y1, float[b, t1, 8] keys1) {{
                keys1 = Concat <axis = 1> (past, x) {attention(1)} }},
            else_branch = prompt () => (float[b, n, 8] y2, float[b, t2, 8] keys2) {{
                keys2 = Identity(x) {attention(2)} }}>
    }}"""
    feeds = [
        {"x": normal(2, n, 8), "mask": normal(2, n + p * cached), "past": normal(2, p, 8)}
        | {"use_cache": np.array([cached])}
        for n, p, cached in ((3, 0, False), (3, 1, False), (1, 3, True), (2, 4, True))
    ]
    agree(saved(tmp_path, text), *feeds)


CHOSEN = "is_high = Greater(s, half) at = NonZero(is_high) rows = Squeeze(at, first)"


def test_nothing_to_suppress_or_to_reduce(tmp_path):
    text = f"""g (float[n, 4] x, float[n] s) => (int64[k, 3] y, float[4] high, int64 low) {{
        {CHOSEN}
        chosen = Gather(x, rows)
        boxes = Unsqueeze(chosen, first)
        own = Gather(s, rows)
        scores = Unsqueeze(own, axes)
        y = NonMaxSuppression(boxes, scores, end, half)
        high = ReduceMax <axes = [0], keepdims = 0> (chosen)
        low = ReduceMin <keepdims = 0> (rows)
    }}"""
    path = saved(tmp_path, text, axes=ints(0, 1), half=np.float32([0.5]))
    fast = itc.compile(itc.import_onnx(path))
    feeds = [{"x": normal(3, 4), "s": np.float32(s)} for s in ([0, 0, 0], [0, 1, 2])]
    interpreted_alike(path, *feeds)
    for feed in feeds:
        for got, expected in zip(fast(**feed), reference(path, feed), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


def test_a_file_that_states_no_boxes(tmp_path):
    text = "g (float[1, 0, 4] b, float[1, 2, 0] s) => (int64[k, 3] y) {y = NonMaxSuppression(b, s)}"
    interpreted_alike(saved(tmp_path, text), {"b": normal(1, 0, 4), "s": normal(1, 2, 0)})


def test_a_convolution_of_no_frames(tmp_path):
    text = """g (int64 t) => (float[1, 16, k] y) {{
        steps = Range(zero, t, one)
        times = Cast <to = 1> (steps)
        x = Unsqueeze(times, axes)
        {}
    }}"""
    weights = {"axes": ints(0, 1), "w": normal(16, 1, 3), "pads": ints(0, 0, 2, 0, 0, 2)}
    path = saved(tmp_path, text.format("p = Pad(x, pads) y = Conv(p, w)"), **weights)
    agree(path, {"t": np.array(0)}, {"t": np.array(5)})
    path = saved(tmp_path, text.format("y = Conv <pads = [1, 1]> (x, w)"), **weights)
    with pytest.raises(itc.ExecutionError, match="exceeds the padded input"):
        itc.interpret(itc.import_onnx(path), np.array(0))


def test_comparing_after_a_size_from_the_data(tmp_path):
    text = f"""g (float[5, 8] x, float[5] s) => (float[k, 8] y) {{
        {CHOSEN}
        chosen = Gather(x, rows)
        y = MatMul(chosen, w)
    }}"""
    module = itc.import_onnx(saved(tmp_path, text, half=np.float32(0.5), w=normal(8, 8)))
    itc.compare(module, (normal(5, 8), np.float32([1, 1, 0, 1, 1])), native=True)


def test_a_call_does_not_fail_for_the_room_of_earlier_ones(tmp_path):
    text = "g (float[n, 60] x, int64[3] s) => (float[k, l, m] y) { t = Reshape(x, s) y = Relu(t) }"
    shapes = ((2000, 60, 1), (1, 2000, 60), (60, 1, 2000), (120_000, 1, 1), (1, 1, 120_000))
    agree(saved(tmp_path, text), *({"x": normal(2000, 60), "s": ints(*s)} for s in shapes))


def test_a_short_table_of_positions(tmp_path, capsys):
    text = """g (int32[b, n] ids) => (float[b, n, 8] y, int32[b] lengths) {
        y, lengths = com.microsoft.EmbedLayerNormalization(ids, , words, places, , gain, gain)
    }"""
    path = saved(tmp_path, text, words=normal(9, 8), places=normal(64, 8), gain=normal(8))
    fast = agree(path, *({"ids": RNG.integers(0, 9, (2, n), np.int32)} for n in (3, 64)))
    assert "nothing was checked" in capsys.readouterr().err
    with pytest.raises(itc.ExecutionError):
        fast(np.ones((1, 65), np.int32))
