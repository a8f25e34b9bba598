"""Shapes, branches and loops that the data decides."""

import ctypes

import numpy as np
import pytest
import torch
from support.external_tools import mlir_opt, needs_mlir_opt
from support.field_cases import Net
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import itc_mlir as itc
from itc_mlir.runtime import load


def head(x):
    n = (x[:, 0] > 0).sum().item()
    return torch.zeros(n, 2) + 1, torch.arange(n), x[:n], x[n:, 1], x[-n::2], x.topk(n, 0).values


def stated_bound(x):
    n = (x.abs().max() * 2).long().item()
    torch._check(n <= 20)
    return torch.arange(n) < x[0, 0]


def at_item(x):
    n = x[:, 0].argmax().item()
    return x[n], x[n - 6], x.narrow(0, n // 2, 2), x.clamp(max=n), torch.full((2,), n % 4)


def overwrite(x):
    y = x.clone()
    y[y > 0] = y[y > 0].cumsum(0)
    y[:, x[0] < 0] *= 2
    return y


def by_two_masks(x):
    rows = x[x[:, 0] > 0]
    return rows[rows[:, 1] > 0].sum(0), rows[:2], rows[-2:], rows @ rows.T, rows.shape[0] * x


def split(x):
    first = (x[:, 0] > 0).sum()
    return x.split([first.item(), (6 - first).item()])


def layers(m, x):
    rows = m.layer(x[x[:, 0] > 0]).relu()
    return rows.softmax(-1), rows.softmax(0), rows.mean(0), nn.functional.layer_norm(rows, [5])


def halve(m, x):
    def step(n, a, b):
        return n + 1, b.clone(), torch.cond(n > 1, lambda v: v / 4, lambda v: v / 2, (a,))

    start = torch.tensor(0), x, x * 3
    return torch.while_loop(lambda n, a, b: a.abs().max() > 0.3, step, start)


def counting(m, x):
    return torch.while_loop(
        lambda n, v: n < 3, lambda n, v: (n + 1, v + m.layer(v)[:, :3] * n), (0, x)
    )[1]


def guarded(m, x):
    at = (x[0, 0] * 100).long().reshape(1)
    return torch.cond((at >= 0) & (at < 6), lambda: x[at] * 2, lambda: x[:1] * 0)


def plain(function):
    return lambda _, x: function(x)


CASES = {
    "mask": plain(lambda x: (x[x > 0], x[x[:, 0] > 0], x[:, x[0] > 0], x.masked_select(x[0] > 0))),
    "nonzero": plain(lambda x: ((x > 0).nonzero(), *torch.where(x > 0), x.relu().argwhere())),
    "nonzero_static": plain(lambda x: torch.nonzero_static(x > 0, size=7)),
    "joined": plain(lambda x: torch.cat([x[x > 0], x[0], x[x < -1]])),
    "sorted": plain(lambda x: x[x > 0].sort(descending=True, stable=True)),
    "unique": plain(lambda x: x.long().unique(return_inverse=True, return_counts=True)),
    "runs": plain(lambda x: x.long().unique_consecutive(return_counts=True)),
    "repeats": plain(lambda x: x.repeat_interleave(x[:, 0].long().clamp(0, 2), 0)),
    "head": plain(head),
    "stated bound": plain(stated_bound),
    "at item": plain(at_item),
    "overwrite": plain(overwrite),
    "two masks": plain(by_two_masks),
    "split": plain(split),
    "layers": layers,
    "branch": lambda m, x: torch.cond(x.sum() > 0, m.layer, lambda v: m.layer(-v).exp(), (x,)),
    "branch of two shapes": plain(
        lambda x: torch.cond(x.sum() > 0, lambda v: v[:2] * 2, lambda v: v[v[:, 0] > -1] + 1, (x,))
    ),
    "loop": halve,
    "counting loop": counting,
    "only one branch runs": guarded,
}


def inputs(rows=6):
    x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(rows)) * 2
    return [x, -x, x.abs(), -x.abs(), x / 100]


def model_of(run):
    torch.manual_seed(0)
    return Net(run, layer=nn.Linear(3, 5)).eval().requires_grad_(False)


def assert_agrees(run, model, calls):
    for x in calls:
        got = [torch.as_tensor(leaf) for leaf in tree_leaves(run(x))]
        assert_close(got, tree_leaves(model(x)), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(7)
def test_every_stage_agrees_with_eager(name, tmp_path):
    model = model_of(CASES[name])
    module = itc.import_torch(model, inputs()[0])
    for pipeline in ("default-pipeline", "convert-itc-to-linalg"):
        itc.run_pipeline(module, pipeline)
        itc.save(module, tmp_path / "m.mlir")
        module = itc.load(tmp_path / "m.mlir")
        assert_agrees(lambda x, module=module: itc.interpret(module, x), model, inputs())
        assert_agrees(itc.compile(module, threads=2), model, inputs())


@pytest.mark.parametrize("name", ["mask", "layers", "head", "branch of two shapes", "loop"])
@pytest.mark.sampled(3)
def test_a_saved_model_with_varying_axes(name, tmp_path):
    model = model_of(CASES[name])
    fast = itc.compile(model, inputs()[0], dynamic=[{0: "rows"}])
    fast.save(tmp_path / "m.itc")
    calls, loaded = inputs(9) + inputs(300), load(tmp_path / "m.itc")
    assert_agrees(fast, model, calls)
    assert_agrees(lambda x: loaded(x.numpy()), model, calls)


def test_a_c_library_tells_the_sizes_that_it_found(tmp_path):
    model, x = model_of(lambda m, x: m.layer(x)[x[:, 0] > 0]), inputs()[0]
    itc.compile(model, x).save(tmp_path / "net.so")
    assert "ITC_NET_OUTPUT_0_ELEMENTS 30" in (tmp_path / "net.h").read_text()
    library, instance = ctypes.CDLL(str(tmp_path / "net.so")), ctypes.c_void_p()
    assert library.itc_net_create(0, ctypes.byref(instance)) == 0
    y, rows = torch.empty(6, 5), ctypes.c_int64()
    assert library.itc_net_run(instance, *(ctypes.c_void_p(t.data_ptr()) for t in (x, y))) == 0
    library.itc_net_found_sizes(instance, ctypes.byref(rows))
    library.itc_net_destroy(instance)
    assert_close(y[: rows.value], model(x))


def test_layers_before_a_selection_are_quantized():
    model, calls = model_of(lambda m, x: m.layer(x)[x[:, 0] > 0]), inputs()
    fast = itc.compile(model, calls[0], quantize="w8a8", calibration=calls)
    assert fast.quantization.integer_share == 1
    for x in calls:
        assert_close(fast(x), model(x), atol=0.1, rtol=0)


def asserting(x):
    torch._assert_async(x[0, 0] > 0, "the corner")
    return x + 1


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda x: x[x > 0].max(), [1, 1, 0], [0, 0, 0], "at least 1|>= 1|check"),
        (lambda x: x[x > 0][1], [1, 1, 0], [1, 0, 0], "at least 2|>= 2|check"),
        (lambda x: x[x > 0] + x[x < 0], [1, -1, 0], [1, 1, 0], "equal|check"),
        (lambda x: x[0].nonzero().squeeze(), [1, 1, 0], [1, 0, 0], "squeeze"),
        (lambda x: x[x > 0].view(-1, 2), [1, 1, 0], [1, 1, 1], "equal|check"),
        (stated_bound, [1, 1, 1], [11, 0, 0], "between 0 and 20"),
        (asserting, [1, 1, 1], [0, 0, 0], "the corner"),
    ],
)
def test_data_that_does_not_fit_stops_the_run(function, good, bad, message):
    model, good, bad = model_of(plain(function)), *torch.tensor([[good], [bad]]).float()
    fast, module = itc.compile(model, good), itc.import_torch(model, good)
    for run in (fast, lambda x: itc.interpret(module, x)):
        with pytest.raises(itc.ExecutionError, match=message):
            run(bad)
        assert_agrees(run, model, [good])


def test_a_size_without_a_bound_grows():
    fast = itc.compile(model_of(lambda _, x: torch.zeros(x.item())), torch.tensor(3))
    assert fast(torch.tensor(5000)).shape == (5000,)


def test_a_complex_result(tmp_path):
    model, x = model_of(plain(torch.fft.rfft)), inputs()[0]
    assert_close((fast := itc.compile(model, x))(x), model(x))
    fast.save(tmp_path / "m.itc")
    pairs = load(tmp_path / "m.itc")(x.numpy())
    np.testing.assert_allclose(pairs, torch.view_as_real(model(x)), atol=1e-5)


@needs_mlir_opt
@pytest.mark.parametrize("name", ["mask", "loop"])
def test_the_export_is_upstream_mlir_and_onnx_refuses(name, tmp_path):
    module = itc.import_torch(model_of(CASES[name]), inputs()[0])
    itc.export(module, tmp_path / "m.mlir")
    mlir_opt(tmp_path / "m.mlir")
    with pytest.raises(itc.UnsupportedError, match="ONNX"):
        itc.export(module, tmp_path / "m.onnx", format="onnx")
