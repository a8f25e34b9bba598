"""ONNX files as input. ONNX Runtime is the reference."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.onnx_files import onnx_function, saved_model

import itc_mlir as itc
from itc_mlir.cli.main import main
from itc_mlir.dialects.module import input_types
from itc_mlir.dialects.types import shape_of
from itc_mlir.support.metrics import sqnr
from tools import onnx_conformance

RNG = np.random.default_rng(0)
LIGHT_MODELS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def R(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def I(*numbers):  # noqa: E743
    return np.array(numbers, np.int64)


def assert_agrees(path, *calls, **options):
    module, theirs = itc.import_onnx(path, **options), onnx_function(path, checked=False)
    fast = itc.compile(module)
    for inputs in calls:
        native = fast(*inputs)
        for results in (
            itc.interpret(module, *inputs),
            native if type(native) is tuple else [native],
        ):
            for got, wanted in zip(results, theirs(*inputs), strict=True):
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)
    return module


@pytest.mark.parametrize("every", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_the_standards_own_cases_are_right_or_refused(every, tmp_path):
    cases = dict([*onnx_conformance.cases().items()][::every])
    outcomes = {
        name: onnx_conformance.outcome(case, tmp_path, True) for name, case in cases.items()
    }
    verdicts = [verdict for verdict, _ in outcomes.values()]
    assert {name: why for name, (verdict, why) in outcomes.items() if verdict == "wrong"} == {}
    assert verdicts.count("right") >= 0.75 * len(cases)
    for case in [*cases.values()][::40]:
        assert onnx_conformance.outcome(case, tmp_path, False)[0] == outcomes[case.name][0]


@pytest.mark.parametrize("path", LIGHT_MODELS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_light_models(path):
    module = itc.import_onnx(path)
    x = R(*shape_of(input_types(module)[0]))
    assert sqnr(onnx_function(path)(x)[0], itc.compile(module)(x)) >= 70


BLOCK = """(float[batch, tokens, 8] x) => (float[batch, tokens, 8] y) {
    shape = Shape(x)
    tokens = Gather(shape, one)
    seen = Slice(table, zero, tokens, zero)
    placed = Add(x, seen)
    mean = ReduceMean<axes = [-1]>(placed)
    centred = Sub(placed, mean)
    squares = Pow(centred, two)
    variance = ReduceMean<axes = [-1]>(squares)
    floor = Add(variance, epsilon)
    spread = Sqrt(floor)
    normal = Div(centred, spread)
    outer = Slice(shape, zero, pair, zero)
    split = Concat<axis = 0>(outer, pair, rest)
    heads = Reshape(normal, split)
    query = Transpose<perm = [0, 2, 1, 3]>(heads)
    key = Transpose<perm = [0, 2, 3, 1]>(heads)
    scores = MatMul(query, key)
    scaled = Div(scores, two)
    shares = Softmax<axis = 3>(scaled)
    blind = IsNaN(shares)
    weights = Where(blind, nothing, shares)
    mixed = MatMul(weights, query)
    rows = Transpose<perm = [0, 2, 1, 3]>(mixed)
    merged = Reshape(rows, shape)
    ["/ffn/MatMul"] hidden = MatMul(merged, weight)
    argument = Div(hidden, root)
    curve = Erf(argument)
    gate = Add(curve, unit)
    whole = Mul(hidden, gate)
    y = Mul(whole, half)
}"""
FLOATS = {"nothing": 0, "two": 2, "epsilon": 1e-5, "root": 2**0.5, "unit": 1, "half": 0.5}
BLOCK_WEIGHTS = {name: np.float32(number) for name, number in FLOATS.items()}
BLOCK_WEIGHTS |= {"zero": I(0), "one": I(1), "pair": I(2), "rest": I(-1)}
BLOCK_WEIGHTS |= {"table": R(77, 8), "weight": R(8, 8)}


@pytest.fixture
def block(tmp_path):
    return saved_model(tmp_path, BLOCK, 11, **BLOCK_WEIGHTS)


def test_an_exported_block_reaches_the_kernels_at_every_shape(block):
    fast = itc.compile(assert_agrees(block, [R(1, 1, 8)], [R(3, 77, 8)]))
    kernels = {step.kernel.rpartition("_")[0] for step in fast.executable.program.steps}
    assert {"attention", "layer_norm", "linear"} <= kernels
    itc.run_pipeline(module := itc.import_onnx(block), "simplify")
    assert "itc.gelu" in str(module)
    with pytest.raises(itc.InputError, match=r"axis 1 of input x \(tokens\) must be from 1 to 77"):
        fast(x=R(1, 78, 8))
    assert "/ffn/MatMul" in str(itc.profile(fast, None, {"x": R(1, 5, 8)}, seconds=0.01))


def test_the_commands_take_a_file_and_never_import_torch(block, tmp_path):
    np.savez(tmp_path / "x.npz", x=R(2, 5, 8))
    np.savez(tmp_path / "data.npz", x=R(16, 5, 8))
    commands = [
        "run model.onnx -i x.npz -o y.npy",
        "compile model.onnx --quantize w8a8 --calibration data.npz -o model.itc",
        "bench model.onnx --seconds 0.01",
        "profile model.onnx --seconds 0.01",
        "compare model.onnx -i x.npz",
        "import model.onnx -o model.mlir",
        "export model.onnx --format onnx -o again.onnx",
    ]
    program = (
        "import sys; from itc_mlir.cli.main import main\n"
        f"assert not any(main(line.split()) for line in {commands})\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "ort" in done.stdout
    (expected,) = onnx_function(block)(np.load(tmp_path / "x.npz")["x"])
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-4)


def test_a_command_reports_a_difference_from_onnx_runtime(tmp_path, monkeypatch, capsys):
    from itc_mlir.importers.onnx.scopes import CONVERTERS

    path = saved_model(tmp_path, "(float[9] x) => (float[9] y) { y = Neg(x) }")
    monkeypatch.setitem(CONVERTERS, "Neg", lambda node, x: x + 1)
    assert main(["run", str(path)]) == 1
    assert "differs from ONNX Runtime" in capsys.readouterr().err


IMAGES = [[R(1, 2, 8, 12)], [R(2, 2, 9, 7)], [R(1, 2, 4, 5)]]
STEPS = [[R(1, 2, 3)], [R(6, 1, 3)]]
CELLS = {"w": R(2, 12, 3), "r": R(2, 12, 4), "b": R(2, 24)}
VARYING = {
    "same padding": (
        """(float[n, 2, h, w] x) => (float[] y) {
            a = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, k)
            y = MaxPool<auto_pad = "SAME_LOWER", strides = [2, 1], kernel_shape = [3, 2]>(a) }""",
        {"k": R(3, 2, 3, 3)},
        IMAGES,
    ),
    "sizes in floats": (
        """(float[n, 2, h, w] x) => (float[] y) {
            s = Shape(x)  f = Cast<to = 1>(s)  g = Mul(f, factors)  l = Floor(g)
            t = Cast<to = 7>(l)
            y = Resize<mode = "linear">(x, , , t) }""",
        {"factors": np.float32([1, 1, 0.5, 1.5])},
        IMAGES,
    ),
    "upsampling": (
        """(float[n, 2, h, w] x) => (float[] y) {
            a = Resize(x, , factors)
            y = ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 1]>(a, k) }""",
        {"factors": np.float32([1, 1, 2, 2]), "k": R(2, 3, 3, 2)},
        IMAGES,
    ),
    "expand and range": (
        """(float[n, 2, h, w] x) => (float[] y) {
            s = Shape(x)  same = Equal(s, minus)  t = Where(same, minus, s)  w = Gather(s, minus)
            r = Range(zero, w, two)  f = Cast<to = 1>(r)  total = ReduceSum(f)  e = Expand(total, t)
            back = Slice(x, last, far, last, last)  y = Add(e, back) }""",
        {
            "minus": np.int64(-1),
            "zero": np.int64(0),
            "two": np.int64(2),
            "last": I(-1),
            "far": I(-(2**63)),
        },
        IMAGES,
    ),
    "axes that turn out to be tied": (
        """(float[a, ?] past, float[b, c] new, float[?, total] mask) => (float[] y) {
            both = Concat<axis = 1>(past, new)  y = Mul(both, mask) }""",
        {},
        [[R(2, 3), R(2, 1), R(2, 4)], [R(1, 1), R(1, 5), R(1, 6)]],
    ),
    "a size that is divided by another": (
        """(float[a, b] x, float[c, d] mask) => (float[] y) {
            s = Shape<end = 1>(x)  t = Concat<axis = 0>(s, minus)  m = Reshape(mask, t)
            n = Shape<start = 1>(x)  cut = Mod(minus, n)  y = Slice(m, zero, cut, minus) }""",
        {"minus": I(-1), "zero": I(0)},
        [[R(2, 3), R(2, 3)], [R(1, 5), R(1, 5)]],
    ),
    "selection by the data": (
        """(float[n, 2, h, w] x) => (float[] y) {
            big = Greater(x, one)  at = NonZero(big)  rows = Transpose(at)
            y = GatherND(x, rows) }""",
        {"one": np.float32(1)},
        [*IMAGES, [R(1, 2, 2, 2) * 0]],
    ),
    "branch": (
        """(float[t, n, 3] x) => (float[] y) {
            s = ReduceSum<keepdims = 0>(x)  up = Greater(s, zero)
            y = If(up) <then_branch = a () => (float[] u) { u = Exp(x) },
                        else_branch = b () => (float[] v) { v = Neg(x) }> }""",
        {"zero": np.float32(0)},
        [[abs(R(2, 1, 3))], [-abs(R(1, 4, 3))]],
    ),
    "loop": (
        """(float[t, n, 3] x) => (float[] y) {
            y = Loop(most, , x) <body = b (int64 i, bool go, float[] v) => (bool on, float[] w) {
                on = Identity(go)  w = Sin(v) }> }""",
        {"most": np.int64(3)},
        STEPS,
    ),
    **{
        f"GRU that resets {when}": (
            f"""(float[t, n, 3] x) => (float[] y, float[] h) {{ y, h = GRU<hidden_size = 4,
                direction = "bidirectional", linear_before_reset = {flag}>(x, w, r, b) }}""",
            CELLS,
            STEPS,
        )
        for flag, when in enumerate(("first", "last"))
    },
    "LSTM with lengths": (
        """(float[t, n, 3] x, int32[n] lengths) => (float[] y, float[] h, float[] c) {
            y, h, c = LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r, b, lengths) }""",
        CELLS | {"r": R(2, 12, 3)},
        [[R(5, 2, 3), np.int32([5, 2])]],
    ),
}


@pytest.mark.parametrize("name", VARYING)
@pytest.mark.sampled(2)
def test_axes_that_vary(name, tmp_path):
    text, weights, calls = VARYING[name]
    assert_agrees(saved_model(tmp_path, text, **weights), *calls)


def test_an_axis_that_cannot_vary_needs_an_example(tmp_path):
    text = '(float[1, 1, n] x) => (float[] y) { ["zoom"] y = Resize(x, , factors) }'
    path = saved_model(tmp_path, text, factors=np.float32([1, 1, 0.7]))
    with pytest.raises(itc.UnsupportedError, match=r"zoom.*axis n\nhint: give example inputs"):
        itc.import_onnx(path)
    with pytest.warns(UserWarning, match="axis n is fixed at 10 by Resize zoom"):
        assert_agrees(path, [x := R(1, 1, 10)], args=(x,))


def test_local_functions_and_a_branch_on_a_constant(tmp_path):
    text = """(float[n] x) => (float[] y) {
        y = If(yes) <then_branch = a () => (float[] u) { u = local.Twice<slope = 0.5>(x) },
                     else_branch = b () => (float[] v) { v = ImageDecoder(x) }> }
    <domain: "local", opset_import: ["" : 21]>
    Twice <slope> (a) => (c) { b = LeakyRelu<alpha: float = @slope>(a)  c = Add(b, b) }"""
    module = itc.import_onnx(saved_model(tmp_path, text, yes=np.True_))
    assert itc.interpret(module, np.float32([-4, 3]))[0].tolist() == [-4, 6]


def test_every_node_that_is_refused_is_listed(tmp_path):
    text = """(float[3, 3] x, int64[2] s) => (float[] y, float[] z) {
        ["first"] a = ImageDecoder(x)  b = Relu(a)  ["second"] y = local.Strange(b)
        ["third"] z = Squeeze(x, s) }"""
    with pytest.raises(itc.UnsupportedError, match=r"(?s)3 operations.*first.*second.*third.*axes"):
        itc.import_onnx(saved_model(tmp_path, text))


def external(tmp_path, location=None):
    (folder := tmp_path / "inner").mkdir()
    path = saved_model(folder, "(float[9] x) => (float[9] y) { y = Add(x, w) }", w=R(9))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    if location:
        (tmp_path / "w.bin").write_bytes((folder / "w.bin").read_bytes())
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
    return path


def test_external_data(tmp_path):
    assert_agrees(external(tmp_path), [R(9)])


def changed(folder, change):
    path = saved_model(folder, "(float[9] x) => (float[9] y) { a = Add(x, w) y = Neg(a) }", w=R(9))
    change(model := onnx.load(path))
    path.write_bytes(model.SerializeToString())
    return path


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-20])
    return path


def short_weights(folder):
    cut_short((path := external(folder)).with_name("w.bin"))
    return path


def doubling_functions(folder):
    head = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    calls = (
        f"{head} F{n} (a) => (c) {{ b = local.F{n + 1}(a) c = local.F{n + 1}(b) }}"
        for n in range(30)
    )
    last = f"{head} F30 (a) => (b) {{ b = Neg(a) }}"
    return saved_model(
        folder, "\n".join(["(float[1] x) => (float[1] y) { y = local.F0(x) }", *calls, last])
    )


HUGE = "(float[1] x) => (float[] y) { y = Expand(x, shape) }"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: d / "absent.onnx", "cannot read"),
        (lambda d: cut_short(changed(d, id)), "not a valid ONNX model"),
        (lambda d: changed(d, onnx.ModelProto.Clear), "not a valid ONNX model"),
        (
            lambda d: changed(d, lambda m: m.graph.node[0].input.__setitem__(0, "y")),
            "form a cycle",
        ),
        (lambda d: changed(d, lambda m: m.graph.initializer[0].dims.append(1 << 40)), "limits"),
        (lambda d: changed(d, lambda m: m.graph.initializer[0].dims.append(2)), "weight 'w'"),
        (lambda d: changed(d, lambda m: setattr(m.opset_import[0], "version", 6)), "opset 6"),
        (
            lambda d: changed(
                d, lambda m: m.graph.initializer[0].CopyFrom(numpy_helper.from_array(R(4), "w"))
            ),
            "Add +a",
        ),
        (lambda d: external(d, "absent.bin"), "absent.bin"),
        (lambda d: external(d, "../w.bin"), "outside"),
        (lambda d: external(d, str(d / "w.bin")), "absolute"),
        (short_weights, "'w'"),
        (doubling_functions, "past the limit"),
        (lambda d: saved_model(d, HUGE, shape=I(1 << 30, 1 << 30)), "past the limit"),
    ],
)
def test_a_bad_file_gets_a_clear_error(make, message, tmp_path):
    with pytest.raises(itc.ItcError, match=message):
        itc.import_onnx(make(tmp_path))
