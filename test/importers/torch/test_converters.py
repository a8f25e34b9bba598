"""Imported ops against eager PyTorch, at the corners that OpInfo's samples leave out."""

import pytest
import torch
import torch.nn.functional as F
from support.hard_cases import CASES, INF, NAN, Net
from torch import nn
from torch.utils import _pytree as pytree

import itc_mlir as itc
from itc_mlir.importers.torch.converters.registry import CONVERTERS, converts

EXTREMES = [0.0, 1e-30, 1e-5, 0.1, 0.5, 1.0, 1.5, 3.1, 8.0, 89.0, 1000.0, 1e30, INF]


def assert_agrees(model, *inputs, rtol=1e-4, atol=1e-5):
    model = model if isinstance(model, nn.Module) else Net(lambda m, *xs, f=model: f(*xs))
    module = itc.import_torch(model.eval(), inputs)
    module.verify()
    got = [torch.tensor(result) for result in itc.interpret(module, *(x.numpy() for x in inputs))]
    with torch.no_grad():
        expected = pytree.tree_leaves(model(*inputs))
    torch.testing.assert_close(got, expected, rtol=rtol, atol=atol, equal_nan=True)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", CASES)
def test_hard_case(name):
    model, inputs = CASES[name]()
    assert_agrees(model, *inputs, atol=1e-4)


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 2e-6), (torch.float64, 1e-11)])
@pytest.mark.parametrize(
    "name",
    [
        *("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
        *("log2", "log10", "exp2", "erfc", "sign"),
    ],
)
def test_composed_function_is_accurate_everywhere(name, dtype, rtol):
    x = torch.tensor([*EXTREMES, *(-x for x in EXTREMES), NAN], dtype=dtype)
    if name in ("sinh", "cosh"):
        x = x[x.abs() != 89]  # PyTorch's vector code overflows here, a little too early.
    assert_agrees(getattr(torch, name), x, rtol=rtol, atol=0)


def test_logarithms_are_exact_at_powers():
    powers = torch.arange(16, dtype=torch.float64)
    assert_agrees(lambda a, b: (a.log2(), b.log10()), 2**powers, 10**powers, rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [torch.floor_divide, torch.remainder, torch.hypot, torch.copysign, torch.fmax, torch.logaddexp],
)
def test_binary_function_at_extremes(function):
    x = torch.tensor([0.0, -0.0, 0.1, 1.0, -1.0, -7.5, 1e30, INF, -INF, NAN])
    assert_agrees(function, x[:, None], x)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integer_powers_and_shifts(dtype):
    def function(a, b):
        return a**b, a**5, 2**b, a << b, a >> b, a >> 1, ~a, a // 3, a % 3, a.clamp(1, 9), a * 0.5

    a, b = torch.tensor([[-100, -2, -1, 0, 1, 3, 127], [0, 1, 2, 7, 8, 31, 63]]).to(dtype)
    assert_agrees(function, a[:, None], b, rtol=0, atol=0)


def test_type_promotion():
    def function(flags, counts, x, wide):
        compared = counts > 1.5, x == wide, x.half() == 0.1, flags == 1
        return flags + flags, flags * 2, counts + x, x * wide, x[:, None] + wide[None], *compared

    x, wide = torch.tensor([0.1, 2.0]), torch.tensor(0.1, dtype=torch.float64)
    assert_agrees(function, torch.tensor([True, False]), torch.tensor([1, 2]).int(), x, wide)


def test_explicit_cast_to_half_precision_rounds():
    assert_agrees(
        lambda x: (x.half().float(), x.bfloat16().float()), torch.randn(9), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "layer",
    [
        nn.ConvTranspose1d(4, 2, 2, stride=5, output_padding=3),
        nn.ConvTranspose1d(4, 6, 3, stride=2, padding=4, dilation=2, groups=2),
        nn.ConvTranspose2d(4, 3, (4, 3), stride=(2, 1), padding=(1, 0), dilation=(1, 3)),
        nn.ConvTranspose3d(4, 4, 3, stride=(1, 2, 3), padding=1, groups=4, bias=False),
    ],
    ids=str,
)
def test_transposed_convolution(layer):
    assert_agrees(layer, torch.randn(2, 4, *(5, 4, 3)[: len(layer.kernel_size)]))


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "area"},
        {"mode": "bilinear"},
        {"mode": "bilinear", "antialias": True},
        {"mode": "bicubic", "align_corners": True},
        {"mode": "bicubic", "antialias": True},
    ],
    ids=str,
)
def test_interpolation(options):
    def function(x):
        scaled = [F.interpolate(x, scale_factor=s, **options) for s in (0.3, (1.05, 2.6), 2)]
        return *scaled, F.interpolate(x, size=(150, 1), **options)

    assert_agrees(function, torch.randn(2, 3, 13, 37))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_interpolation_spreads_a_nan_as_far_as_pytorch(mode):
    x = torch.randn(1, 1, 9, 9)
    x[..., 4, 4] = NAN
    assert_agrees(lambda x: F.interpolate(x, size=17, mode=mode, align_corners=True), x)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_with_an_empty_bag_and_padding(mode):
    bags = nn.EmbeddingBag(5, 3, mode=mode, padding_idx=1)
    assert_agrees(bags, torch.tensor([4, 1, 0, 2, 2, 1]), torch.tensor([0, 3, 3, 5]))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_that_also_crops(mode):
    assert_agrees(lambda x: F.pad(x, (3, -2, -1, 2), mode), torch.randn(1, 2, 5, 6))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5),
        nn.LSTM(3, 4, proj_size=2, bias=False),
        nn.GRU(3, 4, num_layers=2, bidirectional=True),
        nn.RNN(3, 4, nonlinearity="relu"),
        nn.LSTMCell(3, 4),
        nn.GRUCell(3, 4, bias=False),
    ],
    ids=str,
)
def test_recurrent_layer(layer):
    def forward(m, x):
        first = m.layer(x)
        return m.layer(x, first if is_cell else first[1])

    is_cell = isinstance(layer, nn.RNNCellBase)
    assert_agrees(Net(forward, layer=layer), torch.randn(2, 3) if is_cell else torch.randn(5, 2, 3))


@pytest.mark.parametrize(
    ("query", "key", "mask"),
    [
        ((3, 4), (5, 4), (3, 5)),
        ((2, 3, 4), (1, 5, 4), (2, 1, 5)),
        ((2, 1, 3, 4), (1, 2, 5, 4), (1, 5)),
        ((2, 3, 2, 3, 4), (2, 1, 2, 5, 4), (3, 1, 3, 5)),
    ],
)
def test_attention_broadcasts(query, key, mask):
    inputs = (torch.randn(shape) for shape in (query, key, key, mask))
    assert_agrees(F.scaled_dot_product_attention, *inputs)


@pytest.mark.parametrize("decompose", [False, True])
def test_transformer_layer(decompose):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    program = torch.export.export(layer, (x,))
    module = itc.import_torch(program.run_decompositions() if decompose else program)
    torch.testing.assert_close(torch.tensor(itc.interpret(module, x.numpy())[0]), layer(x))


def test_indexed_reads_and_writes():
    def function(x, i, j):
        y = x.clone()
        y[i, :, j] = x[:1, :, 0]
        y[:, j] += 1
        y[y > 1] = 0.5
        y[1:, ::2] *= 3
        y.diagonal(0, 0, 2).zero_()
        return y, x[:, i[:, None], j], x[i, :, j], x[..., j]

    assert_agrees(function, torch.randn(3, 4, 5), torch.tensor([2, -3]), torch.tensor([-1, 1]))


def test_in_place_write_is_seen_through_an_op_that_returns_its_input():
    def function(x):
        y = x + 1
        F.dropout(y, training=False).relu_()
        return y

    assert_agrees(function, torch.randn(9))


def test_ties_and_nans():
    def function(x):
        pooled = F.max_pool2d(x[None], 3, 2, 1, return_indices=True)
        adaptive = F.adaptive_max_pool2d(x[None], (2, 3), return_indices=True)
        ordered = x.sort(dim=0, stable=True, descending=True), x.median(1)[0], x.nanmedian(1)[0]
        return pooled, adaptive, ordered, x.cummax(1), x.min(0)

    x = torch.randint(0, 3, (5, 7)).float()
    x[1, 2] = x[2, 2] = NAN
    x[4] = -INF
    assert_agrees(function, x)


def test_regions_and_conditions():
    def function(x):
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            y = x * torch.tensor([1.0, 2.0])
        return [torch.cond(flag, torch.sin, torch.cos, (y,)) for flag in (y[0] > 0, y[1] > 0)]

    x = torch.tensor([1.0, -1.0])
    module = itc.import_torch(Net(lambda m, x: function(x)).eval(), x)
    got = [torch.tensor(result) for result in itc.interpret(module, x.numpy())]
    y = torch.tensor([1.0, -2.0])
    torch.testing.assert_close(got, [y.sin(), y.cos()])


def test_an_op_that_this_pytorch_lacks_is_skipped():
    before = dict(CONVERTERS)
    converts("no_such_op add.no_such_overload prims::no_such_op")(lambda call: None)
    assert before == CONVERTERS
