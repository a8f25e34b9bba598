"""Dynamic ranges without data: what keeps them accurate, and what the printed figure means."""

import numpy as np
import pytest
import torch
from torch import nn

import itc_mlir as itc
from itc_mlir.compiler.calibration.entry import simplified
from itc_mlir.support.metrics import centred_sqnr, sqnr
from itc_mlir.transforms.quantization.layers import find_layers
from itc_mlir.transforms.quantization.loudness import unpinned_values

pytestmark = pytest.mark.filterwarnings("ignore:the quantized model is far")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(1)
    with torch.no_grad():
        yield


def compiled(model, *example, recipe="w8a8-dynamic", **options):
    return itc.compile(model.eval(), example, quantize=recipe, **options)


@pytest.mark.parametrize("padding", [24, 200])
@pytest.mark.parametrize(
    ("conv", "shape"),
    [
        (nn.Conv1d, (16, 40)),
        (nn.Conv1d, (13, 40)),
        (nn.Conv2d, (16, 6, 40)),
        (nn.Conv2d, (64, 6, 40)),
    ],
)
def test_frames_keep_their_precision_beside_padding(conv, shape, padding):
    model = nn.Sequential(conv(shape[0], 64, 3), nn.ReLU(), conv(64, 16, 3))
    x = torch.randn(1, *shape)
    padded = nn.functional.pad(x, (0, padding), value=-23)
    fast = compiled(model, padded)
    assert fast.quantization.integer_share > 0.9
    assert sqnr(model(x), fast(padded)[..., :36]) >= 33


def test_a_frame_depends_neither_on_padding_nor_on_the_batch():
    model = nn.Sequential(nn.Conv1d(16, 32, 3), nn.ReLU(), nn.Conv1d(32, 16, 1))
    x = torch.randn(2, 16, 40)
    fast, other = compiled(model, x), x.clone()
    other[0, :, 30:], other[1] = -23, 100
    assert torch.equal(fast(x)[0, :, :28], fast(other)[0, :, :28])


@pytest.mark.parametrize("has_example", [True, False])
def test_outlier_channels(has_example):
    model = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 64))
    model[0].weight[[3, 40, 77]] *= 100
    model[1].weight[:, [3, 40, 77]] /= 100
    x = torch.randn(2, 9, 128)
    if has_example:
        fast = compiled(model, x)
    else:
        itc.quantize(module := itc.import_torch(model.eval(), (x,)), "w8a8-dynamic")
        fast = itc.compile(module)
    assert sqnr(model(x), fast(x)) >= 30


@pytest.mark.parametrize("preset", ["w8a8-dynamic", "w4a8-dynamic"])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv1d(24, 8, 5, stride=3, padding=4, dilation=2),
        lambda: nn.Conv1d(5, 8, 3, padding=1),
        lambda: nn.Conv2d(32, 8, (3, 2), stride=(2, 1), padding=(1, 0)),
        lambda: nn.Conv2d(16, 8, 1, stride=2),
        lambda: nn.Conv2d(16, 8, 1),
        lambda: nn.Conv2d(16, 8, 3, groups=2),
        lambda: nn.Conv3d(8, 8, 2, padding=1),
    ],
)
def test_every_window_runs_in_integers_at_any_size(layer, preset):
    model = layer()
    shapes = [
        (n, model.in_channels, *[side] * (model.weight.ndim - 2)) for n, side in ((2, 9), (3, 12))
    ]
    fast = compiled(model, torch.randn(shapes[0]), recipe=preset, dynamic=True)
    assert fast.quantization.integer_share == 1
    for x in map(torch.randn, shapes):
        assert sqnr(model(x), fast(x)) >= (36 if preset == "w8a8-dynamic" else 19)


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_quiet_input_keeps_its_precision(is_calibrated):
    model, x = nn.Linear(64, 8, bias=False), torch.randn(2, 64)
    fast = compiled(model, x, calibration=torch.randn(16, 64) + 1 if is_calibrated else None)
    for loudness in 1, 0.1, 0.01, 0.001:
        y = torch.randn(64, 64) * loudness
        assert sqnr(model(y), fast(y)) >= 38
    assert not fast(0 * x).any()


def test_an_example_in_bytes_serves_an_image_in_fractions():
    model, x = nn.Conv2d(16, 16, 3, bias=False), torch.rand(1, 16, 8, 8)
    fast = compiled(model, torch.rand(1, 16, 8, 8) * 255)
    assert sqnr(model(x), fast(x)) >= 40


@pytest.mark.parametrize("preset", ["w8a8-dynamic", "w4a8-dynamic"])
def test_rounding_errors_cancel_on_the_mean_at_any_loudness(preset):
    model, x = nn.Linear(256, 64, bias=False), torch.rand(256, 256) + 1
    fast = compiled(model, x, recipe=preset)
    itc.quantize(module := itc.import_torch(model, (x,)), preset)
    quiet = x / 1000
    nearest = sqnr(model(quiet), itc.compile(module)(quiet.numpy()))
    assert sqnr(model(quiet), fast(quiet)) > nearest + 3


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up, self.down, self.last = (nn.Linear(8, 8) for _ in range(4))
        self.embed = nn.Embedding(9, 8)
        self.of_tokens, self.of_bytes = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, ids):
        hidden = self.up(nn.functional.layer_norm(self.first(x), [8])).relu()
        y = self.last(self.down(hidden) + x)
        return y, self.of_tokens(self.embed(ids)), self.of_bytes(ids.float())


def test_a_norm_pins_loudness_until_the_input_comes_back():
    module = simplified(
        itc.import_torch(Normed().eval(), (torch.randn(2, 8), torch.arange(8)[None]))
    )
    unpinned = unpinned_values(module)
    names = {layer.name for layer in find_layers(module) if layer.ops[0].input in unpinned}
    assert names == {"first", "last", "of_bytes"}


class Cancelling(nn.Module):
    """Its last layer takes small differences of large values."""

    def __init__(self):
        super().__init__()
        self.body, self.last = nn.Linear(64, 256), nn.Linear(256, 4)
        self.last.weight -= self.last.weight.mean(1, keepdim=True)

    def forward(self, x):
        return self.last(self.body(x).tanh() + 30 * x[:, :1])


def test_a_layer_that_does_the_damage_stays_in_float_and_is_named():
    model, x = Cancelling(), torch.randn(32, 64)
    fast = compiled(model, x)
    assert fast.quantization.spared == ("last",)
    assert str(fast.quantization).endswith("in float: last")
    forced = compiled(model, x, recipe=itc.Recipe("w8a8-dynamic", [{"adapt": False}]))
    assert forced.quantization.integer_share == 1
    assert fast.quantization.sqnr > forced.quantization.sqnr + 15


def test_the_mean_of_the_logits_is_not_signal():
    model, x = nn.Linear(64, 100), torch.randn(16, 64)
    model.bias += 50
    fast = compiled(model, x)
    assert fast.quantization.sqnr == pytest.approx(centred_sqnr(model(x), fast(x)), abs=0.01)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 32)

    def forward(self, x, is_padding):
        y = self.project(x)[:, None]
        seen = ~is_padding[:, None, None]
        return (y + nn.functional.scaled_dot_product_attention(y, y, y, seen))[:, 0] + x


def test_padded_positions_are_left_out_of_the_figure_and_of_calibration():
    model, is_padding = Masked(), torch.arange(12) >= torch.tensor([[5], [9]])
    x = torch.randn(2, 12, 32) * (1 + 999 * is_padding[..., None])
    for options in {}, {"recipe": "w8a8", "calibration": [(x, is_padding)]}:
        fast = compiled(model, x, is_padding, **options)
        found = centred_sqnr(*(run(x, is_padding)[~is_padding] for run in (model, fast)))
        assert found > 35
        assert fast.quantization.sqnr == pytest.approx(found, abs=0.01)


def test_the_rotation_is_a_float_op_that_exports():
    model, x = nn.Linear(64, 8).eval(), torch.randn(3, 64)
    itc.quantize(module := itc.import_torch(model, (x,)), "w8a8-dynamic")
    itc.run_pipeline(module, "remove-quantization")
    assert "itc.hadamard" in str(module)
    np.testing.assert_allclose(itc.compile(module)(x.numpy()), model(x), atol=0.02)
