"""An axis that cannot vary, or only at great cost, is given up without the others."""

import copy

import pytest
import torch
from support.field_cases import Net
from torch import nn
from torch.testing import assert_close

import itc_mlir as itc
from itc_mlir.pytorch.accelerating import race
from itc_mlir.pytorch.accelerating.fallbacks import AllInPyTorch

R = torch.randn
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_lenet_keeps_its_batch(compiles):
    layers = nn.Conv2d(1, 4, 5), nn.MaxPool2d(2), nn.Conv2d(4, 8, 5), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10)).eval()
    fast = itc.compile(model, (R(2, 1, 28, 28),), dynamic=True)
    for batch in (1, 7):
        assert_close(fast(x := R(batch, 1, 28, 28)), model(x))
    assert len(compiles) == 1


def test_cross_attention_keeps_its_batch_and_both_lengths(compiles):
    inner = nn.MultiheadAttention(32, 4, batch_first=True)
    model = Net(lambda m, q, kv: m.inner(q, kv, kv)[0], inner=inner).eval()
    fast = itc.compile(model, (R(2, 5, 32), R(2, 9, 32)), dynamic=True)
    assert_close(fast(*(args := (R(3, 11, 32), R(3, 6, 32)))), model(*args))
    assert len(compiles) == 1


def test_windows_give_up_the_sides_and_keep_the_batch(compiles):
    def shifted_windows(_, x):
        for _ in range(4):
            n, c, height, width = x.shape
            padded = nn.functional.pad(x, (0, -width % 7, 0, -height % 7)).roll((3, 3), (2, 3))
            windows = padded.reshape(n, c, padded.shape[2] // 7, 7, padded.shape[3] // 7, 7)
            merged = (windows - windows.mean((3, 5), keepdim=True)).reshape(padded.shape)
            x = merged[..., :height, :width]
            x = nn.functional.pad(x, (0, width % 2, 0, height % 2))[..., ::2, ::2]
        return x

    model = Net(shifted_windows).eval()
    fast = itc.compile(model, (R(2, 3, 100, 90),), dynamic=True)
    assert_close(fast(x := R(5, 3, 100, 90)), model(x))
    assert len(compiles) == 1


@pytest.mark.filterwarnings("error::itc_mlir.FallbackWarning")
def test_a_size_in_a_buffer_is_folded(runs):
    def padded(model, x):
        return model.layer(nn.functional.pad(x, (int(model.padding), 0)))

    model = Net(padded, layer=nn.Conv1d(4, 4, 3), padding=torch.tensor(2)).eval()
    fast, x = itc.accelerate(model), R(1, 4, 9)
    for padding in (2, 5):
        model.padding.fill_(padding)
        assert_close(fast(x), model(x))
        assert runs[-1].inputs[0].shape[1] == 4
        runs.clear()


def test_an_images_sides_vary_once_a_second_size_has_come(compiles):
    fast = itc.accelerate(model := nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).eval())
    for shape, count in (
        ((1, 3, 9, 9), 1),
        ((4, 3, 9, 9), 1),
        ((2, 3, 12, 8), 2),
        ((1, 3, 7, 20), 2),
    ):
        assert_close(fast(x := R(shape)), model(x))
        assert len(compiles) == count


@pytest.mark.parametrize(("ours", "loses"), [(0.05, True), (0.021, False), (0.002, False)])
def test_native_code_that_loses_to_eager_is_refused(ours, loses, monkeypatch):
    monkeypatch.setattr(race, "timeit", lambda run, number: run())
    if loses:
        with pytest.raises(AllInPyTorch, match=r"2\.5 times as long"):
            race.require_no_slower(lambda: ours, lambda: 0.02, first_eager=0.03)
    else:
        race.require_no_slower(lambda: ours, lambda: 0.02, first_eager=0.03)


def test_a_part_that_loses_runs_in_pytorch(monkeypatch, runs):
    times = iter([1.0, *[0.01, 1.0, 1.0] * 4])
    monkeypatch.setattr(race, "timeit", lambda run, number: next(times))
    fast = itc.accelerate(model := nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).eval())
    with pytest.warns(itc.FallbackWarning, match="times as long as PyTorch"):
        fast(x := R(3, 8))
    runs.clear()
    assert_close(fast(x), model(x))
    assert not runs


def test_batches_that_were_equal_may_come_to_differ(compiles):
    model = Net(lambda m, x, y: m.layer(x) @ y.T, layer=nn.Linear(8, 8)).eval()
    fast = itc.accelerate(model)
    for rows, others, count in ((3, 3, 1), (5, 5, 1), (2, 7, 2), (4, 6, 2), (2, 2, 2)):
        assert_close(fast(*(args := (R(rows, 8), R(others, 8)))), model(*args))
        assert len(compiles) == count


def test_a_buffer_that_is_written_is_not_folded():
    def counting(model, x):
        model.hits += (x > 5).sum()
        return nn.functional.pad(x, (int(model.padding), 0)) + model.hits

    model = Net(counting, padding=torch.tensor(2), hits=torch.tensor(0)).eval()
    fast, reference = itc.accelerate(model), copy.deepcopy(model)
    for x in torch.tensor([[1.0, 2], [9, 9], [9, 1], [1, 1]]):
        assert_close(fast(x), reference(x))
