"""`itc.compile` compares an imported file with ONNX Runtime."""

import gc
import weakref

import numpy as np
import onnx
import onnxruntime
import pytest
from support.onnx_files import saved_model

import itc_mlir as itc
from itc_mlir.cli.main import main
from itc_mlir.dialects.itc import NegOp, ParameterOp
from itc_mlir.importers.onnx.scopes import CONVERTERS

RNG = np.random.default_rng(0)
X, W = (RNG.standard_normal(shape).astype(np.float32) for shape in [(8, 32), (32, 32)])
TEXT = "(float[n, 32] x) => (float[n, 32] y) { a = MatMul(x, w) y = Neg(a) }"


@pytest.fixture
def path(tmp_path):
    return saved_model(tmp_path, TEXT, w=W)


@pytest.fixture
def runs(monkeypatch):
    seen, real = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "run", lambda *a: seen.append(a[2]) or real(*a)
    )
    return seen


@pytest.mark.parametrize(
    "options", [{}, {"args": (X,)}, {"quantize": "w8a8-dynamic"}, {"target": "neon"}]
)
def test_a_wrong_import_is_found(path, monkeypatch, options):
    monkeypatch.setitem(CONVERTERS, "Neg", lambda node, x: x + 1)
    with pytest.raises(itc.MismatchError, match="differs from ONNX Runtime"):
        itc.compile(itc.import_onnx(path), **options)
    itc.compile(itc.import_onnx(path), verify=False, **options)


def test_onnx_runtime_runs_once_on_the_given_inputs(path, runs):
    itc.compile(itc.import_onnx(path), kwargs={"x": X})
    (inputs,) = runs
    np.testing.assert_array_equal(inputs["x"], X)
    assert main(["run", str(path)]) == 0
    assert len(runs) == 2


def without_negation(module, path):
    (op,) = (op for op in module.walk() if isinstance(op, NegOp))
    op.result.replace_all_uses_with(op.input)


def with_other_weights(module, path):
    (op,) = (op for op in module.walk() if isinstance(op, ParameterOp))
    op.weight = ParameterOp("w", 2 * op.array).weight


CHANGES = {
    "ops": without_negation,
    "weights": with_other_weights,
    "quantized": lambda module, path: itc.quantize(module, "w4a8", X),
    "file gone": lambda module, path: path.unlink(),
    "file replaced": lambda module, path: saved_model(path.parent, TEXT, w=-W),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", CHANGES)
def test_nothing_is_compared_after_a_change(path, runs, change):
    CHANGES[change](module := itc.import_onnx(path), path)
    itc.compile(module)
    assert not runs


def test_external_weights_count_as_the_file(path, runs):
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin")
    itc.compile(module := itc.import_onnx(path))
    path.with_name("w.bin").write_bytes((-W).tobytes())
    itc.compile(module)
    assert len(runs) == 1


def test_the_file_is_found_from_another_folder(path, runs, monkeypatch):
    monkeypatch.chdir(path.parent)
    module = itc.import_onnx(path.name)
    monkeypatch.chdir("/")
    itc.compile(module)
    assert len(runs) == 1


def test_the_module_neither_holds_the_path_nor_is_kept_alive(path, tmp_path):
    itc.save(module := itc.import_onnx(path), tmp_path / "saved.mlir")
    assert str(tmp_path) not in (tmp_path / "saved.mlir").read_text()
    reference = weakref.ref(module)
    del module
    gc.collect()
    assert reference() is None
