import pkgutil
import subprocess
import sys
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.hard_cases import Net
from torch import nn
from torch.testing import assert_close

import itc_mlir as itc
from itc_mlir.compiler.driver import Driver
from itc_mlir.lowering.kernels import ConvertToKernels
from itc_mlir.pytorch import table

Pair = namedtuple("Pair", "low high")


class Mixer(nn.Module):
    def forward(self, a, b, *, gain=1.0, extra=None):
        total = a - gain * b if extra is None else a - gain * b + extra["shift"]
        return {"total": total, "pair": Pair(a.amin(), b.amax()), "none": None, "gain": gain}


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def builds(monkeypatch):
    """Every executable that is built."""
    built, build = [], Driver.build
    monkeypatch.setattr(Driver, "build", lambda *args: built.append(build(*args)) or built[-1])
    return built


@pytest.fixture(scope="module")
def linear():
    model = nn.Linear(6, 5).eval()
    return model, itc.compile(model, (torch.randn(3, 6),))


def test_structure_is_the_models_own_and_keywords_may_come_in_any_order():
    model, (a, b, c) = Mixer().eval(), torch.randn(3, 4)
    fast = itc.compile(model, (a,), {"b": b, "gain": 2.0, "extra": {"shift": c}})
    expected = model(c, a, gain=2.0, extra={"shift": b})
    for got in (
        fast(c, extra={"shift": b}, gain=2.0, b=a),
        fast(c, a, gain=2.0, extra={"shift": b}),
        fast(b=a, gain=2.0, a=c, extra={"shift": b}),
    ):
        assert_close(got, expected)
        assert isinstance(got["pair"], Pair)
    assert_close(
        fast(a, b, gain=3.0, extra={"shift": c}), model(a, b, gain=3.0, extra={"shift": c})
    )
    with pytest.raises(itc.InputError, match=r"input 'extra'\['shift'\] must be a tensor"):
        fast(a, b, gain=2.0, extra={"other": c})


def test_one_tensor_given_twice_is_still_two_inputs():
    x, y = torch.randn(2, 4)
    assert_close(itc.compile(Mixer().eval(), (x, x))(x, y)["total"], x - y)


def test_arrays_give_arrays(linear):
    model, fast = linear
    x = torch.randn(3, 6)
    for _ in range(2):  # The second call takes the short way.
        got = fast(x.numpy()[::-1])
        assert type(got) is np.ndarray
        assert_close(torch.tensor(got), model(x.flip(0)))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T.contiguous().T,
        lambda x: x[:1].expand(3, 6),
        lambda x: torch.cat([x, x])[2:5],
        torch._neg_view,
        nn.Parameter,
    ],
)
def test_inputs_are_read_by_value_however_they_are_stored(linear, view):
    model, fast = linear
    x = torch.randn(3, 6)
    fast(x)
    assert_close(fast(view(x)), model(view(x)))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((), "compiled for 1 positional argument, but got 0"),
        ((torch.ones(3, 6),) * 2, "but got 2"),
        ((torch.ones(3, 6).double(),), "float32 with rank 2, but is a tensor of float64"),
        ((np.ones((3, 6)),), "float64"),
        ((np.full((3, 6), "a"),), "unsupported dtype"),
        ((torch.ones(18),), "rank 1"),
        ((None,), "but is None"),
        (([1.0],), "must be a tensor"),
        ((torch.ones(3, 6, device="meta"),), "on the CPU"),
        ((torch.ones(3, 6).to_sparse(),), "dense"),
        ((torch.ones(3, 7),), "7"),
    ],
)
def test_bad_inputs_are_refused(linear, args, message):
    _, fast = linear
    fast(torch.ones(3, 6))
    with pytest.raises(itc.InputError, match=message):
        fast(*args)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (torch.relu, {}),
        (nn.Dropout(), {}),
        (nn.ReLU().eval(), {"threads": 0}),
        (nn.ReLU().eval(), {"target": "vax"}),
    ],
)
def test_bad_arguments_are_refused(model, options):
    with pytest.raises(itc.ItcError):
        itc.compile(model, (torch.ones(2),), **options)


def test_later_calls_leave_earlier_results_alone(linear):
    model, fast = linear
    inputs = torch.randn(4, 3, 6)
    assert_close(torch.stack([fast(x) for x in inputs]), model(inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_model_returns_its_own_dtype(dtype):
    model, x = nn.Linear(6, 5).to(dtype).eval(), torch.randn(3, 6).to(dtype)
    assert_close(itc.compile(model, (x,))(x), model(x), atol=0.01, rtol=0.01)


def test_an_index_out_of_range_is_an_error():
    fast = itc.compile(nn.Embedding(4, 3).eval(), (torch.tensor([3]),))
    with pytest.raises(itc.ExecutionError):
        fast(torch.tensor([4]))


def test_every_variant_is_verified_unless_that_is_turned_off():
    def traced_differently(_, x):
        return x + (len(x) == 3 and torch.compiler.is_exporting())

    model = Net(traced_differently).eval()
    fast = itc.compile(model, (torch.ones(2),))
    with pytest.raises(itc.MismatchError, match="3 of 3 elements differ"):
        fast(torch.ones(3))
    assert itc.compile(model, (torch.ones(3),), verify=False)(torch.ones(3)).tolist() == [2, 2, 2]


def test_padded_transformer_encoders_verify():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
    fast = itc.compile(model, (x,), {"src_key_padding_mask": padding})
    with torch.enable_grad():
        expected = model(x, src_key_padding_mask=padding).detach()
    assert_close(fast(x, src_key_padding_mask=padding), expected)


def test_the_least_recently_used_variant_is_dropped(builds, monkeypatch):
    monkeypatch.setattr(table, "MOST_FORMS", 2)
    fast = itc.compile(nn.ReLU().eval(), (torch.ones(1),), dynamic=False, cache=False)
    for size in (2, 1, 3, 1, 2):
        assert fast(torch.ones(size)).tolist() == [1] * size
    assert [executable.inputs[0].shape for executable in builds] == [(1,), (2,), (3,), (2,)]


def test_variants_share_their_weights(builds):
    fast = itc.compile(nn.Linear(200, 100).eval(), (torch.ones(40, 200),))
    fast(torch.ones(50, 200))
    assert np.shares_memory(*(max(built.program.constants, key=len) for built in builds))


def test_threads_compile_each_variant_once(builds):
    model = nn.Linear(6, 5).eval()
    fast = itc.compile(model, (torch.ones(1, 6),))
    inputs = [torch.randn(1 + index % 3, 6) for index in range(60)]
    expected = [model(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(fast, inputs)), expected)
    assert len(builds) == 2


@pytest.mark.parametrize("change", [lambda w: w.mul_(2), lambda w: w.data[1].zero_()])
def test_variants_never_mix_old_and_new_weights(change):
    model, x = nn.Linear(6, 5).eval(), torch.randn(3, 6)
    fast, expected = itc.compile(model, (x,)), model(x)
    change(model.weight)
    assert_close(fast(x), expected)
    with pytest.raises(itc.InputError, match="weights have changed"):
        fast(x[:2])


def test_the_unpacked_weights_are_freed(monkeypatch):
    arrays, build = [], Driver.build

    def recording(builder, module):
        arrays.extend(weakref.ref(op.array.base) for op in module.walk() if hasattr(op, "weight"))
        return build(builder, module)

    monkeypatch.setattr(Driver, "build", recording)
    fast = itc.compile(nn.Embedding(50_000, 30).eval(), (torch.tensor([1]),))
    assert [array() is None for array in arrays] == [True]
    assert fast(torch.tensor([2])).shape == (1, 30)


def test_a_dynamic_exported_program_takes_new_shapes():
    model = nn.Linear(6, 5).eval()
    program = torch.export.export(
        model, (torch.ones(3, 6),), dynamic_shapes=[{0: torch.export.Dim("batch")}]
    )
    x = torch.randn(7, 6)
    assert_close(itc.compile(program)(x), model(x))


def test_the_default_pipeline_runs():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    steps = itc.compile(model, (torch.ones(1, 3, 8, 8),)).executable.program.steps
    assert any(set(step.modules) == {"0", "1", "2"} for step in steps)


@pytest.mark.parametrize(
    "passes", [[], "default-pipeline", "convert-itc-to-linalg", [ConvertToKernels()]]
)
def test_a_module_compiles_at_any_stage_and_stays_as_it_is(linear, passes):
    model, x = linear[0], torch.randn(3, 6)
    module = itc.import_torch(model, (x,))
    itc.run_pipeline(module, passes)
    before = str(module)
    fast = itc.compile(module)
    assert str(module) == before
    assert_close(fast(x), model(x))
    assert_close(fast(x.numpy()), model(x).numpy())
    with pytest.raises(itc.InputError, match=r"\[3, 6\]"):
        fast(x[:2])


def test_a_module_compiles_without_torch(linear, tmp_path):
    itc.save(itc.import_torch(linear[0], (torch.ones(3, 6),)), tmp_path / "m.mlir")
    script = """
import sys, numpy, itc_mlir as itc
assert "xdsl" not in sys.modules
assert itc.compile(itc.load("m.mlir"))(numpy.ones((3, 6), "float32")).shape == (3, 5)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_no_submodule_hides_a_public_name():
    submodules = {module.name for module in pkgutil.iter_modules(itc.__path__)}
    assert not submodules & set(itc.__all__)
    assert all(callable(getattr(itc, name)) for name in itc.__all__)
