"""A NaN or an infinity in an input never becomes a finite answer under a static range."""

import numpy as np
import onnx
import pytest
import torch
from support.c_programs import run_from_c
from support.quantization import batches, quantized
from torch import nn
from torch.nn import functional

import itc_mlir as itc
from itc_mlir.runtime import load


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.run = nn.Linear(16, 16), nn.Linear(16, 16), forward
        self.conv, self.next = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3)
        self.lstm = nn.LSTM(16, 16, batch_first=True)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def attend(m, x, mask=None):
    heads = m.a(x).unflatten(-1, (2, 8)).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(heads, heads, heads, mask)
    return x + m.b(mixed.transpose(1, 2).flatten(2))


def compiled(forward, *inputs, quantize="w8a8", **options):
    model = Net(forward).eval()
    return model, itc.compile(model, inputs, quantize=quantize, calibration=[inputs], **options)


def spoiled(x, value=torch.nan):
    x = x.clone()
    x[1].view(-1)[3] = value
    return x


ROWS, TOKENS, IMAGES = (4, 16), (4, 5, 16), (4, 3, 8, 8)
AS_EAGER = {
    "layers": (lambda m, x: m.b(m.a(x).relu()), ROWS),
    "each token alone": (lambda m, x: m.b(m.a(x).relu()), TOKENS),
    "attention": (attend, TOKENS),
    "batch merged": (lambda m, x: m.b(m.a(x.flatten(0, 1)).relu()).view(4, 5, 16).sum(1), TOKENS),
    "batch second": (lambda m, x: m.a(x.transpose(0, 1)).mean(0), TOKENS),
    "axes swapped": (lambda m, x: m.b(m.a(x).relu().transpose(0, 1)), TOKENS),
    "batch reversed": (lambda m, x: m.b(m.a(x).flip(0).mean(0, keepdim=True)), ROWS),
    "rows mixed": (lambda m, x: m.b(m.a(x).softmax(0)), ROWS),
    "images": (lambda m, x: m.next(m.conv(x).relu()).mean((2, 3)), IMAGES),
    "removed first": (lambda m, x: m.b(m.a(x.nan_to_num(0, 1, -1))), ROWS),
    "selected away": (lambda m, x: m.a(torch.where(x.isfinite(), x, 0)), ROWS),
    "sliced away": (lambda m, x: m.a(x[:, 1:]), TOKENS),
    "removed last": (lambda m, x: m.a(x).nan_to_num(0, 1, -1), ROWS),
    "half precision": (lambda m, x: m.a(x.half().float()).half(), ROWS),
}


@pytest.mark.parametrize("name", AS_EAGER)
def test_the_results_are_nan_where_eagers_are(name):
    forward, shape = AS_EAGER[name]
    model, fast = compiled(forward, x := torch.randn(shape))
    for value in torch.nan, torch.inf, -torch.inf:
        got, expected = fast(spoiled(x, value)), model(spoiled(x, value)).detach()
        is_finite = model(spoiled(x)).isfinite()
        assert torch.equal(got.isfinite(), is_finite)
        if not is_finite.all():
            assert torch.equal(got[is_finite], fast(x)[is_finite])
            torch.testing.assert_close(got[is_finite], expected[is_finite], atol=0.1, rtol=0.1)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(m.a(x).flip(0)),
        lambda m, x: m.b(m.a(x).roll(1, 0)),
        lambda m, x: m.b(m.a(x).cumsum(0)),
        lambda m, x: m.b(m.a(x)[[2, 3, 1, 0]]),
        lambda m, x: m.b(functional.pad(m.a(x), (0, 0, 1, -1))),
        lambda m, x: m.b((y := m.a(x)) @ y.T @ y),
        lambda m, x: m.b(m.lstm(x[None])[0]),
        lambda m, x: m.b(m.a(x).T.reshape(4, 16)),
    ],
)
def test_where_rows_move_no_nan_is_missed(forward):
    model, fast = compiled(forward, x := torch.randn(ROWS))
    assert fast(spoiled(x))[model(spoiled(x)).isnan()].isnan().all()
    assert fast(x).isfinite().all()


@pytest.mark.parametrize(
    "quantize",
    [
        "w8a16",
        "w4a8",
        "w8a8-dynamic",
        "w4a8-dynamic",
        itc.Recipe("w8a8", [{"module": "a", "float": True}]),
    ],
)
def test_other_recipes_keep_nan_too(quantize):
    _, fast = compiled(AS_EAGER["layers"][0], x := torch.randn(ROWS), quantize=quantize)
    assert fast(spoiled(x)).isnan().sum(1).tolist() == [0, 16, 0, 0]


def test_a_nan_that_the_model_makes_is_kept():
    _, fast = compiled(lambda m, x: m.b(m.a(x.log())), x := torch.rand(ROWS) + 1)
    assert fast(spoiled(x, -1)).isnan().sum(1).tolist() == [0, 16, 0, 0]


def test_a_mask_may_hold_minus_infinity_but_not_nan():
    x, mask = torch.randn(TOKENS), torch.zeros(4, 1, 1, 5)
    mask[..., 4] = -torch.inf
    _, fast = compiled(attend, x, mask)
    assert fast(x, mask).isfinite().all()
    assert fast(x, spoiled(mask)).isnan().sum((1, 2)).tolist() == [0, 80, 0, 0]


def test_a_saved_model_keeps_samples_apart_at_any_size(tmp_path):
    compiled(attend, torch.randn(TOKENS), dynamic=True)[1].save(tmp_path / "m.itc")
    got = load(tmp_path / "m.itc")(spoiled(torch.randn(3, 7, 16)).numpy())
    assert np.isnan(got).sum((1, 2)).tolist() == [0, 112, 0]


def test_a_library_for_c_keeps_nan(tmp_path):
    _, fast = compiled(AS_EAGER["layers"][0], x := torch.randn(ROWS))
    (got,) = run_from_c(fast, [spoiled(x).numpy()], tmp_path)
    assert np.isnan(got).sum(1).tolist() == [0, 16, 0, 0]


@pytest.mark.filterwarnings("error")
def test_a_nan_in_the_call_that_compiles_a_variant_is_no_sign_of_poor_accuracy():
    _, fast = compiled(lambda m, x: m.conv(x), x := torch.randn(IMAGES))
    assert fast(spoiled(x[:2])).isnan().flatten(1).all(1).tolist() == [False, True]


def test_a_cnn_sums_only_its_input_and_still_quantizes_it_in_the_first_convolution():
    fast, (x,) = itc.compile(quantized("cnn")), batches("cnn", 1)[0]
    kinds = [step.kernel.partition("_")[0] for step in fast.executable.program.steps]
    assert kinds[:4] == ["reduce", "reduce", "map", "conv"]
    assert fast.executable.program.steps[2].bytes < 100
    x[0, 0, 0, 0] = torch.nan
    assert fast(x)[0].isnan().all()


def test_an_onnx_export_has_no_trace_of_it(tmp_path):
    itc.export(quantized("cnn"), tmp_path / "m.onnx", format="onnx")
    assert not {"ReduceSum", "Sub"} & {n.op_type for n in onnx.load(tmp_path / "m.onnx").graph.node}
