"""`dynamic=`: one compile for many shapes, and never a wrong result for any."""

import copy
import multiprocessing
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from support.c_programs import run_varying_from_c
from support.hard_cases import Net
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import itc_mlir as itc
from itc_mlir.dialects.varying import axes_of
from itc_mlir.importers.torch import entry as frontend
from itc_mlir.runtime import load

R = torch.randn
NAMES = {"x": {0: "batch", 1: "tokens"}, "mask": {0: "batch", 1: "tokens"}}


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.places = nn.Linear(8, 8), nn.Parameter(R(40, 8))
        self.eval().requires_grad_(False)

    def forward(self, x, mask):
        return (self.layer(x + self.places[: x.shape[1]]) * mask[..., None]).mean(1)


def request(batch, tokens):
    return R(batch, tokens, 8), torch.rand(batch, tokens)


@pytest.fixture
def traces(monkeypatch):
    made, real = [], frontend.import_program
    monkeypatch.setattr(frontend, "import_program", lambda *a, **k: made.append(1) or real(*a, **k))
    return made


@pytest.fixture(scope="module")
def named():
    return itc.compile(Pooled(), request(2, 5), dynamic=NAMES, threads=2)


@pytest.fixture(scope="module")
def saved(named, tmp_path_factory):
    named.save(path := tmp_path_factory.mktemp("saved") / "model.itc")
    return load(path)


def assert_serves(fast, model, shapes):
    for shape in shapes:
        inputs = request(*shape)
        assert_close(torch.as_tensor(fast(*inputs)), model(*inputs))


BATCH, TOKENS = Dim("batch"), Dim("tokens", max=40)


@pytest.mark.parametrize(
    ("example", "dynamic"),
    [
        ((1, 1), True),
        ((8, 8), True),
        ((1, 4), NAMES),
        ((3, 4), {"x": {0: BATCH, 1: TOKENS}, "mask": (BATCH, TOKENS)}),
        ((3, 4), ((Dim.AUTO, Dim.DYNAMIC, Dim.STATIC), {0: Dim.AUTO, -1: Dim.AUTO})),
    ],
)
def test_one_compile_serves_every_size(example, dynamic, traces):
    fast = itc.compile(model := Pooled(), request(*example), dynamic=dynamic)
    assert_serves(fast, model, [(1, 1), (1, 40), (7, 1), (5, 13)])
    assert len(traces) == 1


@pytest.mark.parametrize(("dynamic", "count"), [(None, 2), (False, 4)])
def test_a_second_shape_compiles_the_general_variant(dynamic, count, traces):
    fast = itc.compile(model := Pooled(), request(1, 3), dynamic=dynamic)
    assert_serves(fast, model, [(1, 3), (1, 9), (4, 2), (2, 1), (1, 9)])
    assert len(traces) == count


def test_a_warm_start_keeps_the_axes(traces):
    for dynamic in (True, True, False):
        fast = itc.compile(Pooled(), request(2, 3), dynamic=dynamic)
        assert bool(fast.executable.program.axes) == dynamic
    assert len(traces) == 2


def test_an_exported_program_keeps_its_axes(tmp_path, traces):
    shapes = {"x": {1: TOKENS}, "mask": {1: TOKENS}}
    torch.export.save(
        torch.export.export(Pooled(), request(2, 5), dynamic_shapes=shapes),
        path := tmp_path / "m.pt2",
    )
    fast = itc.compile(torch.export.load(path))
    assert_serves(fast, Pooled(), [(2, 1), (2, 40)])
    assert len(traces) == 1 and fast.executable.inputs[0].shape[0] == 2


BRANCHES = {
    "above a size": lambda _, x: x * 2 if x.shape[0] > 4 else x + 1,
    "at size 1": lambda _, x: -x if x.shape[0] == 1 else x + 1,
    "at one size": lambda _, x: -x if x.shape[0] == 7 else x + 1,
    "on parity": lambda _, x: -x if x.shape[0] % 2 else x + 1,
    "on a quotient": lambda _, x: -x if (x.shape[0] + 3) // 4 > 1 else x + 1,
    "between axes": lambda _, x: -x if x.shape[0] > x.shape[1] else x + 1,
    "in Python": lambda _, x: x * len(str(int(x.shape[0]) ** 2)),
    "by squeezing": lambda _, x: x.squeeze(0) + 1,
}


@pytest.mark.filterwarnings("ignore:axis")
@pytest.mark.parametrize("first", [1, 6])
@pytest.mark.parametrize("name", BRANCHES)
@pytest.mark.sampled(2)
def test_a_branch_on_a_size_is_never_wrong(name, first, tmp_path):
    model = Net(BRANCHES[name]).eval()
    fast = itc.compile(model, R(first, 3), dynamic=True)
    fast.save(tmp_path / "m.itc")
    loaded = load(tmp_path / "m.itc")
    for rows in (1, 2, 7, 8):
        x = R(rows, 3)
        assert_close(fast(x), model(x))
        try:
            assert_close(torch.from_numpy(loaded(x.numpy())), model(x))
        except itc.InputError:
            assert rows != first


def test_an_op_that_pins_an_axis_says_so():
    model = Net(lambda _, x: torch.fft.fft(x).abs()).eval()
    with pytest.warns(UserWarning, match=r"axis 1 of input \w+ is fixed at 5: aten.\w*fft\w* at "):
        fast = itc.compile(model, R(2, 5), dynamic=True)
    assert str(fast.executable.inputs[0]) == "float32[inputs_0_0, 5]"
    assert_close(fast(x := R(3, 6)), model(x))
    with pytest.raises(itc.UnsupportedError, match=r"axis 1 .* aten\.\w*fft"):
        itc.compile(model, R(2, 5), dynamic=([{1: "length"}],))


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        ("yes", "must be True, False"),
        ({"y": {0: "n"}}, "names 'y', but the inputs are x, mask"),
        ({"x": {3: "n"}}, "axis 3, but that input has 3 axes"),
        ({"x": {0: "a b"}}, "name of letters"),
        ({"x": {0: 2.5}}, "must be a name"),
        ({"x": {2: "features"}}, "axis 2 of input x is fixed at 8"),
        ({"x": {0: "n", 1: "n"}, "mask": {0: "n", 1: "n"}}, "axis 1 of input x must be"),
    ],
)
def test_a_bad_request_is_refused(dynamic, message):
    with pytest.raises(itc.ItcError, match=message):
        itc.compile(Pooled(), request(2, 5), dynamic=dynamic)


@pytest.mark.parametrize(("rows", "message"), [(1, r"shape \[1, 3\]"), (None, r"shape \[")])
def test_verification_tries_other_sizes(rows, message, monkeypatch):
    from itc_mlir.pytorch.variant import Variant

    def faulty(self, call, run=Variant.run):
        is_hit = len(call.tensors()[0]) == rows if rows else len(call.tensors()[0]) > 4
        return [output + is_hit for output in run(self, call)]

    monkeypatch.setattr(Variant, "run", faulty)
    with pytest.raises(itc.MismatchError, match=message):
        itc.compile(nn.Linear(3, 3).eval(), R(4, 3), dynamic=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (request(2, 41), r"axis 1 of input x \(tokens\) must be from 1 to 40, not 41"),
        (request(0, 3), r"axis 0 of input x \(batch\) must be at least 1"),
        ((R(2, 3, 8), R(2, 4)), "axis 1 of input mask must be 3, not 4, since tokens is 3"),
        ((R(2, 3, 7), R(2, 3)), "axis 2 of input x must be 8"),
        ((R(2, 3), R(2, 3)), r"float32\[batch, tokens, 8\], not float32\[2, 3\]"),
    ],
)
def test_a_saved_model_names_the_axis_at_fault(inputs, message, saved):
    with pytest.raises(itc.InputError, match=message):
        saved(*(x.numpy() for x in inputs))
    assert_serves(saved, Pooled(), [(3, 40)])


def test_a_c_library_takes_sizes_and_refuses_bad_ones(tmp_path):
    model = Net(lambda m, x: (x + m.table[: x.shape[1]]).relu() @ x.mT, table=R(9, 4)).eval()
    fast, x = itc.compile(model, R(2, 3, 4), dynamic=([{0: "n", 1: "long"}],)), R(5, 9, 4)
    (got,) = run_varying_from_c(fast, [((5, 9), x.numpy())], tmp_path)
    assert_close(torch.tensor(got), model(x))
    refusals = {
        (1, 10): "long must be at most 9",
        (-1, 2): "n must be at least 1",
        (1 << 62, 9): "out of memory",
    }
    for sizes, message in refusals.items():
        with pytest.raises(RuntimeError, match=message):
            run_varying_from_c(fast, [(sizes, x.numpy())], tmp_path)


def call_in_worker(model, inputs):
    return model(*inputs)


def test_models_travel_to_other_processes(named, saved):
    arrays = [x.numpy() for x in request(3, 7)]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for model in (named, saved):
            for got in (pool.apply(call_in_worker, (model, arrays)), copy.deepcopy(model)(*arrays)):
                np.testing.assert_array_equal(got, model(*arrays))


@pytest.mark.parametrize("options", [{}, {"quantize": "w8a8-dynamic"}])
def test_an_unpickled_model_still_compiles_new_shapes(options):
    fast = itc.compile(nn.Linear(32, 8).eval(), R(2, 32), **options)
    assert_close(pickle.loads(pickle.dumps(fast))(x := R(5, 32)), fast(x))


def test_a_model_that_cannot_be_pickled_leaves_only_its_code():
    fast = pickle.loads(pickle.dumps(itc.compile(Net(lambda _, x: x + 1).eval(), R(2))))
    assert_close(fast(x := R(2)), x + 1)
    with pytest.raises(itc.InputError, match="could not be pickled"):
        fast(R(3))


def test_memory_follows_the_largest_call(named):
    model = Pooled()

    def calls(seed, count):
        rng = Random(seed)
        for number in range(count):
            inputs = request(rng.randint(1, 60), rng.randint(1, 40))
            result = named(*inputs)
            if number % 50 == 0:
                assert_close(result, model(*inputs))

    def megabytes():
        return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(calls, range(4), [400] * 4))
        before = megabytes()
        list(pool.map(calls, range(4, 8), [2500] * 4))
        assert megabytes() - before < 4


@pytest.mark.parametrize("preset", ["w8a8", "w4a8-dynamic"])
def test_calibration_takes_samples_of_mixed_shapes(preset):
    samples = [request(1 + n % 3, 1 + 3 * n) for n in range(12)]
    fast = itc.compile(
        model := Pooled(), request(1, 4), quantize=preset, calibration=samples, dynamic=True
    )
    assert fast.quantization.integer_share == 1
    assert_close(fast(*(inputs := request(5, 33))), model(*inputs), atol=0.15, rtol=0)
    with pytest.raises(itc.InputError, match="calibration sample 1: axis 1 of input x"):
        itc.calibrate(
            itc.import_torch(model, request(2, 3), dynamic=NAMES), [request(1, 2), request(1, 50)]
        )


def test_compare_profile_and_tune(named):
    model, samples = Pooled(), [request(1 + n % 3, 2 + n) for n in range(8)]
    comparison = itc.compare(model, request(2, 3), None, "w8a8", samples, dynamic=True)
    assert comparison.passed and comparison.layers
    assert itc.compare(model, request(2, 3), against=named, data=samples).passed
    kernels = itc.profile(named, request(7, 11), seconds=0.01).kernels
    assert sum(kernel.multiply_adds for kernel in kernels) == 7 * 11 * 8 * 8
    recipe = itc.tune(
        model, request(2, 3), None, "w8a8", samples, min_sqnr=20, max_iterations=1, dynamic=True
    )
    assert recipe.tuning.met


def test_every_dumped_stage_compiles_onward(tmp_path):
    itc.compile(model := Pooled(), request(2, 5), dynamic=NAMES, dump_dir=tmp_path)
    assert "#itc.dims<[batch, tokens, 8]>" in (tmp_path / "01-imported.mlir").read_text()
    for path in tmp_path.glob("*.mlir"):
        module = itc.load(path)
        assert axes_of(module).range_of("tokens") == (1, 40)
        assert_serves(itc.compile(module), model, [(1, 1), (3, 40)])


def test_a_long_recurrent_layer_is_one_kernel():
    model = Net(lambda m, x: m.net(x), net=nn.LSTM(4, 8)).eval()
    fast = itc.compile(model, R(500, 2, 4))
    assert len(fast.executable.program.steps) < 12


def test_an_argument_that_goes_to_kwargs_keeps_no_axis_from_varying():
    class Scaled(torch.nn.Module):
        def forward(self, x, **options):
            return x * options["gain"] + options["offset"]

    extras = {"gain": 2, "offset": torch.ones(3)}
    fast = itc.compile(Scaled().eval(), (torch.randn(2, 3),), extras, dynamic=True)
    assert fast.executable.program.axes
    torch.testing.assert_close(fast(x := torch.randn(5, 3), **extras), 2 * x + 1)
