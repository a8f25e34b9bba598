import gc
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from itc_mlir.pytorch import table
from itc_mlir.runtime import Executable
from itc_mlir.torch_backend import FallbackWarning

# Whatever a test does not expect to be left to PyTorch must run natively.
pytestmark = pytest.mark.filterwarnings("error::itc_mlir.torch_backend.FallbackWarning")


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def native_calls(monkeypatch):
    calls, run = [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda *args: calls.append(args[0]) or run(*args))
    return calls


def small_cnn():
    layers = (
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Flatten(),
    )
    return nn.Sequential(*layers).eval()


def compiled(model, **options):
    return torch.compile(model, backend="itc", **options)


@pytest.mark.parametrize(("dynamic", "programs"), [(False, 3), (None, 2), (True, 1)])
def test_each_shape_runs_as_one_native_call(dynamic, programs, native_calls):
    model = small_cnn()
    fast = compiled(model, dynamic=dynamic, options={"verify": False})
    for batch in (2, 3, 4, 3):
        x = torch.randn(batch, 3, 6, 5)
        assert_close(fast(x), model(x))
    assert (len(native_calls), len(set(native_calls))) == (4, programs)


def test_python_numbers_may_change():
    fast, x = compiled(lambda x, gain, n: (x * gain)[:n].exp(), dynamic=True), torch.randn(9)
    for gain, n in [(0.5, 3), (1.5, 3), (1.5, 4)]:
        assert_close(fast(x, gain, n), (x * gain)[:n].exp())


def test_unsupported_ops_are_reported_and_the_rest_is_compiled(native_calls):
    def model(x):
        y = (x * 2).T
        return torch.fft.rfft(y).abs().T.reshape(-1).tanh() + y.sum()

    x = torch.randn(8, 5)
    with pytest.warns(FallbackWarning, match=r"aten.fft_rfft at .*test_backend.py:\d+"):
        assert_close(compiled(model)(x), model(x))
    assert len(set(native_calls)) == 2


def test_control_flow_on_data(native_calls):
    def model(x):
        return x.sin() if x.sum() > 0 else x.cos()

    fast = compiled(model)
    for x in (torch.rand(4), -torch.rand(4)):
        assert_close(fast(x), model(x))
    assert len(set(native_calls)) == 3


def test_gradients_are_pytorchs():
    model, x = small_cnn(), torch.randn(2, 3, 6, 5)
    with torch.enable_grad(), pytest.warns(FallbackWarning, match="torch.no_grad"):
        got, expected = (
            torch.autograd.grad(run(x).sum(), model[0].weight) for run in (compiled(model), model)
        )
    assert_close(got, expected)


def test_training_mode_updates_statistics_and_drops_out():
    x, results = torch.randn(2, 3, 6, 5), []
    with pytest.warns(FallbackWarning, match="writes to its state"):
        for wrap in (compiled, lambda model: model):
            torch.manual_seed(1)
            model = small_cnn().train()
            results.append((wrap(model)(x), model.state_dict()))
    assert_close(*results)


def test_random_ops_draw_eagers_numbers():
    def model(x):
        return F.dropout(x.exp(), training=True).tanh() + torch.rand(50)

    x, results = torch.randn(50), []
    with pytest.warns(FallbackWarning, match="random"):
        for run in (compiled(model), model):
            torch.manual_seed(1)
            results.append([run(x), run(x)])
    assert_close(*results)


def test_inputs_are_mutated():
    x = torch.ones(3)
    with pytest.warns(FallbackWarning, match="writes to its input"):
        assert compiled(lambda x: x.add_(1) * 2)(x).tolist() == [4, 4, 4]
    assert x.tolist() == [2, 2, 2]


def test_results_alias_and_lie_in_memory_as_in_eager():
    def model(x):
        y = x.T + 1
        return x[1], y, y.T, *y.split(2)

    x = torch.zeros(3, 4)
    got = compiled(model)(x)
    assert [t.stride() for t in got] == [t.stride() for t in model(x)]
    got[0].fill_(7)
    got[1].fill_(8)
    assert x[1].tolist() == [7] * 4
    assert all((view == 8).all() for view in got[2:])


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight[3, 4].add_(1),
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.bias.data[3].add_(1),
        lambda layer: setattr(layer.weight, "data", layer.weight.flip(0)),
        lambda layer: setattr(layer, "bias", nn.Parameter(layer.bias + 1)),
    ],
)
def test_changed_weights_take_effect(change):
    model, x = nn.Sequential(nn.Linear(200, 100)).eval(), torch.randn(2, 200)
    fast = compiled(model)
    fast(x)
    change(model[0])
    assert_close(fast(x), model(x))


def test_models_that_share_a_graph_keep_their_own_weights():
    models, x = [small_cnn(), small_cnn()], torch.randn(2, 3, 6, 5)
    for model in models * 2:
        assert_close(compiled(model)(x), model(x))


def test_compiling_stops_when_numbers_never_settle(monkeypatch):
    monkeypatch.setattr(table, "MOST_FORMS", 1)
    fast = compiled(lambda x, n: x + n, dynamic=True)
    fast(torch.ones(2), 5)
    with pytest.warns(FallbackWarning, match="keep changing"):
        assert fast(torch.ones(3), 6).tolist() == [7, 7, 7]


@pytest.mark.parametrize("cache", [True, False])
def test_parts_use_the_disk_cache(cache, cache_folder):
    compiled(small_cnn(), options={"cache": cache})(torch.randn(2, 3, 6, 5))
    assert any(Path(cache_folder).rglob("*.itc")) == cache


def test_parts_are_dumped(tmp_path):
    compiled(small_cnn(), options={"dump_dir": tmp_path})(torch.randn(2, 3, 6, 5))
    assert len(list(tmp_path.glob("*/05-kernels.mlir"))) == 1


def test_a_fused_optimizers_step_is_noticed():
    table, row = nn.Embedding(4000, 64), torch.tensor([1001])
    fast, optimizer = compiled(table), torch.optim.Adam(table.parameters(), 0.1, fused=True)
    fast(row)
    with torch.enable_grad():
        table(row)[0, 7].backward()
    optimizer.step()
    assert_close(fast(row), table(row))


def test_an_unused_draw_moves_the_generator():
    def model(x):
        torch.rand_like(x)
        return x * 2 + torch.rand_like(x)

    with pytest.warns(FallbackWarning, match="random"):
        results = [(torch.manual_seed(0), f(torch.ones(3)))[1] for f in (model, compiled(model))]
    assert_close(*results)


def test_a_mode_is_accepted(native_calls):
    assert compiled(lambda x: x + 1, mode="reduce-overhead")(torch.ones(2)).tolist() == [2, 2]
    assert native_calls


@pytest.mark.parametrize("write", [lambda w: w.data, lambda w: w.detach().numpy()])
def test_a_small_write_to_a_large_weight_is_noticed(write):
    model, x = nn.Sequential(nn.Linear(256, 256)).eval(), torch.randn(3, 256)
    fast = compiled(model)
    for value in (9, -9):
        fast(x), fast(x)
        write(model[0].weight)[5, 20:30] = value
        assert_close(fast(x), model(x))


def test_variants_are_freed_with_their_model(native_calls):
    compiled(model := small_cnn())(torch.randn(2, 3, 6, 5))
    held = [weakref.ref(native_calls.pop()), weakref.ref(model[0].weight.untyped_storage())]
    del model, native_calls[:]
    gc.collect()
    gc.collect()  # The first has let go of the variants, which are cyclic too.
    assert [reference() for reference in held] == [None, None]
