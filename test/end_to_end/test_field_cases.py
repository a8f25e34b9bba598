"""Models with state, complex numbers and unusual arguments, over a series of calls."""

import copy
import ctypes
import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.field_cases import CASES, Net, draws
from torch import nn
from torch.testing import assert_close

import itc_mlir as itc
from itc_mlir.runtime import load
from itc_mlir.support.metrics import sqnr

R = torch.randn
REFUSED = {
    "python_step_counter": "its state 'step'",
    "state_starts_as_none": "its state 'hidden'",
    "packed_bidirectional_lstm": "pack|trace",
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_follows(model, calls, **options):
    eager, before = copy.deepcopy(model.eval()), copy.deepcopy(model.state_dict())
    fast = itc.compile(model, calls[0], **options)
    for call in calls:
        ours, theirs = copy.deepcopy(call), copy.deepcopy(call)
        assert_close(fast(*ours), eager(*theirs), rtol=1e-4, atol=1e-4)
        assert_close(*([x for x in one if torch.is_tensor(x)] for one in (ours, theirs)))
    assert_close(model.state_dict(), before)
    return fast


@pytest.mark.parametrize("name", CASES)
def test_field_cases(name):
    model, calls = CASES[name]()
    if name in REFUSED:
        with pytest.raises(itc.UnsupportedError, match=REFUSED[name]):
            itc.compile(model.eval(), calls[0])
    else:
        assert_follows(model, calls)


def rebinds(m, x):
    m.held = m.held * 0.5 + x
    return m.held + 1


def rebinds_a_pair(m, x):
    m.pair = m.cell(x, m.pair)
    return m.pair[0]


def rebinds_in_a_list(m, x):
    y, m.held[0] = x + m.held[0], x
    return y


def plain(run, **attributes):
    vars(model := Net(run)).update(attributes)
    return model


STATEFUL = {
    "buffer": lambda: Net(rebinds, held=R(2, 3)),
    "attribute": lambda: plain(rebinds, held=R(2, 3)),
    "in place": lambda: plain(lambda m, x: x * m.held.add_(1), held=R(3)),
    "through data": lambda: Net(lambda m, x: x * m.held.data[1:].add_(1).sum(), held=R(3)),
    "pair": lambda: Net(rebinds_a_pair, cell=nn.LSTMCell(3, 4), pair=(R(2, 4), R(2, 4))),
    "list": lambda: Net(rebinds_in_a_list, held=[torch.zeros(2, 3)]),
    "step": lambda: Net(lambda m, x: x + m.step.add_(1), step=torch.tensor(0)),
    "input": lambda: Net(lambda m, x: x[1].relu_() * 2),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_state_is_followed(name):
    assert_follows(STATEFUL[name](), draws(3, 2, 3))


def averages(m, x):
    y, m.notes.last = (x if m.notes.last is None else (x + m.notes.last) / 2), x
    return y


def grows(m, x):
    m.held = torch.cat([m.held, x])
    return m.held.sum(0)


def warms_up(m, x):
    m.calls += 1
    return x * (m.calls > 100)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (Net(averages, notes=SimpleNamespace(last=None)), "notes.last"),
        (Net(grows, held=R(1, 3)), "held"),
        (Net(warms_up, calls=0), "calls"),
    ],
)
def test_other_state_is_refused_by_name(model, name):
    with pytest.raises(itc.UnsupportedError, match=f"state '{name}'"):
        itc.compile(model.eval(), R(2, 3))


def test_a_cached_table_is_no_state():
    def run(m, x):
        m.table = torch.arange(3.0) if m.table is None else m.table
        m.last = x * m.table
        return m.last

    assert_follows(Net(run, table=None), draws(2, 2, 3))


def test_state_is_shared_by_shapes_and_saved_and_reset(tmp_path):
    model, _ = CASES["streaming_conv_cache"]()
    fast = assert_follows(model, [(R(1, 3, length),) for length in (6, 4, 9)])
    fast.save(tmp_path / "m.itc")
    x, copies = R(1, 3, 6), [load(tmp_path / "m.itc"), pickle.loads(pickle.dumps(fast))]
    copies.append(copy.deepcopy(fast))
    continued, fresh = fast(x).numpy(), copy.deepcopy(model)(x).numpy()
    assert not np.allclose(continued, fresh)
    for other in copies:
        np.testing.assert_allclose(other(x.numpy()), continued, atol=1e-6)
        other.reset()
        np.testing.assert_allclose(other(x.numpy()), fresh, atol=1e-6)


def test_a_c_library_holds_the_state(tmp_path):
    model, calls = CASES["streaming_conv_cache"]()
    (fast := itc.compile(model.eval(), calls[0])).save(tmp_path / "net.so")
    assert "input_1" not in (tmp_path / "net.h").read_text()
    library, instance = ctypes.CDLL(str(tmp_path / "net.so")), ctypes.c_void_p()
    assert library.itc_net_create(0, ctypes.byref(instance)) == 0
    for _ in range(2):
        for (x,) in calls:
            y = torch.empty(1, 4, 6)
            pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, y))
            assert library.itc_net_run(instance, *pointers) == 0
            assert_close(y, fast(x))
        library.itc_net_reset(instance)
        fast.reset()
    library.itc_net_destroy(instance)


def test_calibration_threads_the_state():
    model, calls = CASES["streaming_conv_cache"]()
    fast = itc.compile(model.eval(), calls[0], quantize="w8a8", calibration=calls * 3)
    assert fast.quantization.integer_share == 1
    assert all(sqnr(model(x).numpy(), fast(x).numpy()) > 25 for (x,) in calls)


def test_a_written_input_must_have_its_own_memory():
    fast, x = itc.compile(Net(lambda _, x, y: x.add_(1) * y).eval(), (R(3), R(3))), R(3)
    with pytest.raises(itc.InputError, match="share memory"):
        fast(x, x)


def rotary(m, x):
    pairs = torch.view_as_complex(x.reshape(2, -1, 2))
    return torch.view_as_real(pairs * m.turns[: pairs.shape[1]])


def ratio(x):
    z = torch.complex(x, x.flip(0))
    return ((z - 2j) / (z.conj() + 3) + z[:1].exp() * 0.5).angle()


def packed(transform):
    return lambda _, x: torch.view_as_real(transform(x).resolve_conj())


COMPLEX = {
    "odd": (lambda _, x: torch.fft.irfft(torch.fft.rfft(x) * 2, 15), 15),
    "split": (packed(torch.fft.rfft), 1200),
    "split and back": (lambda _, x: torch.fft.irfft(torch.fft.rfft(x, norm="ortho")), 1024),
    "two axes": (packed(lambda x: torch.fft.ifft2(torch.fft.fftshift(torch.fft.fft2(x)))), 6),
    "hermitian": (lambda _, x: torch.fft.hfft(x, 7), 6),
    "rotary": (rotary, 6),
    "arithmetic": (lambda _, x: ratio(x), 6),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_arithmetic(name):
    run, length = COMPLEX[name]
    assert_follows(Net(run, turns=torch.polar(R(5).abs(), R(5))), draws(1, 2, length))


def test_a_number_from_item_is_an_operand():
    assert_follows(Net(lambda _, x: x * (x.sum().item() / 2 + 1)), draws(2, 4))


@dataclass
class Answer:
    scores: torch.Tensor


def test_a_dataclass_may_be_returned():
    fast = itc.compile(Net(lambda _, x: Answer(x + 1)).eval(), x := R(3))
    assert_close(fast(x).scores, x + 1)


def test_an_artifact_keeps_each_form_of_an_optional_argument(tmp_path):
    model, calls = CASES["optional_argument"]()
    assert_follows(model, calls).save(tmp_path / "m.itc")
    for call in calls:
        got = load(tmp_path / "m.itc")(*(x if x is None else x.numpy() for x in call))
        np.testing.assert_allclose(got, model(*call), atol=1e-6)


def test_the_hint_for_a_packed_sequence_works():
    model, calls = CASES["packed_bidirectional_lstm"]()
    with pytest.raises(itc.UnsupportedError, match=r'hint: .*torch.compile\(model, backend="itc"'):
        itc.compile(model.eval(), calls[0])
    fast = torch.compile(model, backend="itc")
    for call in calls:
        assert_close(fast(*call), model(*call))
