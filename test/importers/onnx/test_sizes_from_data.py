"""Shapes, bounds and branches that only a run can tell."""

from itertools import product

import numpy as np
import pytest
import torch
from support.onnx_models import RNG, agree, build, ints, normal, one_node, reference, save

import itc_mlir as itc
from itc_mlir.runtime import load

RANGE = "g (int64 n) => (int64[k] y) { y = Range(zero, n, one) }"


def test_room_grows_in_a_saved_model_up_to_its_limit(tmp_path):
    path = save(tmp_path, build(RANGE, zero=np.int64(0), one=np.int64(1)))
    itc.compile(itc.import_onnx(path)).save(tmp_path / "m.itc")
    fast = load(tmp_path / "m.itc")
    for count in 3, 0, 100_000, -5:
        np.testing.assert_array_equal(fast(np.array(count)), np.arange(count))
    with pytest.raises(itc.ExecutionError, match="1,000,000,000,000, which is past the limit"):
        fast(np.array(10**12))
    assert fast(np.array(2)).tolist() == [0, 1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pytorch_model_needs_no_bound_either(dynamic):
    class Frames(torch.nn.Module):
        def forward(self, durations):
            return (torch.arange(durations.sum().item())[:, None] < durations.cumsum(0)).float()

    fast = itc.compile(Frames().eval(), (torch.tensor([1, 2, 3]),), dynamic=dynamic)
    for durations in torch.tensor([[1, 2, 3], [900, 0, 4000], [0, 0, 0], [2, 2, 2]]):
        assert torch.equal(fast(durations), Frames()(durations))


@pytest.mark.parametrize(
    ("op", "values"),
    [
        ("Reshape", [(3, 4), (-1, 2), (0, -1), (12, 1)]),
        ("Tile", [(1, 1), (3, 2), (0, 2)]),
        ("Pad", [(0, 0, 0, 0), (1, 2, 0, 3), (-1, 1, 0, -2)]),
    ],
)
def test_sizes_that_are_inputs(tmp_path, op, values):
    feeds = [{"x": normal(2, 6), "sizes": ints(*one)} for one in values]
    agree(save(tmp_path, one_node(op, {"x": [2, 6], "sizes": [len(values[0])]}, feeds)), *feeds)


def test_expand_to_a_shape_that_is_an_input(tmp_path):
    feeds = [
        {"x": normal(1, 6), "shape": ints(*shape)} for shape in ((2, 4, 6), (3, 1, 1), (1, 0, 6))
    ]
    agree(save(tmp_path, one_node("Expand", {"x": [1, 6], "shape": [3]}, feeds)), *feeds)


@pytest.mark.parametrize("step", [1, 3, -1, -2])
@pytest.mark.parametrize("is_known", [False, True])
def test_every_slice(tmp_path, step, is_known):
    bounds, x = (-(2**63), -9, -5, -1, 0, 2, 5, 9), normal(5)
    feeds = [{"x": x, "a": ints(a), "b": ints(b)} for a, b in product(bounds, bounds)]
    rest = {"axes": ints(0), "steps": ints(step)}
    if not is_known:
        agree(
            save(tmp_path, one_node("Slice", {"x": [5], "a": [1], "b": [1]} | rest, feeds)), *feeds
        )
    for feed in feeds if is_known else ():
        path = save(tmp_path, one_node("Slice", feed | {"x": [5]} | rest, [{"x": x}]))
        np.testing.assert_array_equal(
            itc.interpret(itc.import_onnx(path), x), reference(path, {"x": x})
        )


@pytest.mark.parametrize("limit", ["", "most"])
def test_a_loop_that_stacks_and_ends_early(tmp_path, limit):
    text = f"""g (float[1] x) => (float[1] last, float[k, 1] all) {{
        last, all = Loop("{limit}", yes, x) <body = step (int64 i, bool on, float[1] old)
            => (bool[1] still, float[1] next, float[1] kept) {{
            next = Add(old, old)
            kept = Neg(next)
            still = Less(next, bound)
        }}>
    }}"""
    path = save(tmp_path, build(text, most=np.int64(8), yes=True, bound=np.float32(100)))
    agree(path, *({"x": np.float32([x])} for x in (1, 200, 1e-9)))


def test_a_sequence_that_a_loop_fills(tmp_path):
    text = """g (float[b, 3] x) => (float[4, b, 3] y) {
        none = SequenceEmpty()
        all = Loop(count, yes, none) <body = step (int64 i, bool on, seq(float[b, 3]) old)
            => (bool still, seq(float[b, 3]) next) {
            gain = Cast <to = 1> (i)
            scaled = Mul(x, gain)
            next = SequenceInsert(old, scaled)
            still = Identity(on)
        }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
    }"""
    agree(save(tmp_path, build(text, count=np.int64(4), yes=True)), {"x": normal(2, 3)})


def test_an_if_whose_branches_differ_in_rank_follows_the_example(tmp_path):
    text = """g (float[n, 4] x) => (float[] y) {
        shape = Shape(x)
        rows = Gather(shape, zero)
        is_one = Equal(rows, one)
        y = If(is_one) <
            then_branch = squeezed () => (float[4] a) { a = Squeeze(x, first) },
            else_branch = whole () => (float[n, 4] b) { b = Identity(x) }>
    }"""
    path = save(tmp_path, build(text, zero=np.int64(0), one=np.int64(1), first=ints(0)))
    fast = agree(path, {"x": normal(5, 4)}, example={"x": normal(3, 4)})
    with pytest.raises(itc.InputError, match="at least 2"):
        fast(normal(1, 4))


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_over_images_and_classes(tmp_path, centred):
    text = f"""g (float[b, n, 4] boxes, float[b, 5, n] scores, int64[1] most)
        => (int64[k, 3] y) {{
        y = NonMaxSuppression <center_point_box = {centred}> (boxes, scores, most, overlap, least)
    }}"""
    feeds = [
        {
            "boxes": RNG.random((b, n, 4), np.float32),
            "scores": RNG.random((b, 5, n), np.float32).round(1),
            "most": ints(most),
        }
        for b, n, most in ((2, 200, 2**62), (1, 1, 3), (3, 40, 2), (1, 9, 0))
    ]
    agree(save(tmp_path, build(text, overlap=np.float32([0.3]), least=np.float32([0.5]))), *feeds)


@pytest.mark.parametrize(
    "rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil", "linear", "cubic"]
)
@pytest.mark.parametrize(
    "coordinates",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"],
)
def test_every_mode_of_resize(tmp_path, rounding, coordinates):
    how = {"mode": rounding} if rounding in ("linear", "cubic") else {"nearest_mode": rounding}
    for before, after in product((1, 4, 9, 20), (1, 2, 6, 10, 27)):
        feed, inputs = (
            {"x": normal(2, before)},
            {"x": [2, before], "_": None, "__": None, "sizes": ints(2, after)},
        )
        model = one_node(
            "Resize", inputs, [feed], opset=19, coordinate_transformation_mode=coordinates, **how
        )
        (got,) = itc.interpret(itc.import_onnx(path := save(tmp_path, model)), feed["x"])
        np.testing.assert_allclose(
            got, reference(path, feed)[0], atol=2e-5, err_msg=f"{before} to {after}"
        )


def test_the_sign_of_nan(tmp_path):
    feed = {"x": np.float32([np.nan, -2, 0, 3])}
    path = save(tmp_path, one_node("Sign", {"x": [4]}, [feed]))
    np.testing.assert_array_equal(
        itc.compile(itc.import_onnx(path))(**feed), reference(path, feed)[0]
    )
