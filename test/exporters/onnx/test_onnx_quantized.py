"""Files that ONNX Runtime's quantizer wrote run in integers, and as accurately as they do there."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from support.onnx_files import onnx_function, saved_model

import itc_mlir as itc
from itc_mlir.compiler.onnx_runtime import runtime_call
from itc_mlir.support.metrics import sqnr

NET = """(float[n, 4, 8, 8] x) => (float[n, 6] y) {
    ["stem"] a = Conv<pads = [1, 1, 1, 1]>(x, k1, b1)
    b = Relu(a)
    ["depthwise"] c = Conv<pads = [1, 1, 1, 1], group = 8>(b, k2)
    d = Add(b, c)
    e = GlobalAveragePool(d)
    f = Flatten(e)
    ["hidden"] g = MatMul(f, w1)
    ["head"] y = Gemm<transB = 1>(g, w2, b2)
}"""
SHAPES = {"k1": (8, 4, 3, 3), "b1": 8, "k2": (8, 1, 3, 3), "w1": (8, 16), "w2": (6, 16), "b2": 6}
X = np.random.default_rng(1).standard_normal((16, 4, 8, 8), np.float32)


class Data(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [{"x": X}]

    def get_next(self):
        return self.left.pop() if self.left else None


def quantized(folder, form, **options):
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, np.float32) + 0.5 for name, shape in SHAPES.items()}
    original, path = saved_model(folder, NET, 17, **weights), folder / "quantized.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(original, path, **options)
    else:
        quantization.quantize_static(original, path, Data(), QuantFormat[form], **options)
    return original, path


UNSIGNED = {"weight_type": QuantType.QUInt8}


@pytest.mark.filterwarnings("error:the file is quantized")
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("QDQ", {"per_channel": True}),
        ("QDQ", UNSIGNED | {"activation_type": QuantType.QUInt8}),
        ("QOperator", UNSIGNED | {"activation_type": QuantType.QUInt8, "per_channel": True}),
        ("dynamic", UNSIGNED),
    ],
)
def test_every_layer_multiplies_integers(form, options, tmp_path):
    original, path = quantized(tmp_path, form, **options)
    fast, (truth,) = itc.compile(itc.import_onnx(path)), onnx_function(original, checked=False)(X)
    _, (theirs,) = runtime_call(path, itc.import_onnx(path), [X])
    assert sqnr(theirs, fast(X)) > sqnr(truth, theirs) + 3
    products = [step for step in fast.executable.program.steps if step.multiply_adds]
    assert len(products) >= 4
    assert all(step.integer for step in products)


def test_a_layer_that_stays_in_float_is_named(tmp_path):
    _, path = quantized(tmp_path, "QDQ", nodes_to_exclude=["stem"])
    with pytest.warns(UserWarning, match=r"stay in float: stem \([^;]*$"):
        itc.import_onnx(path)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:the file is quantized")
def test_minilm():
    names = "model", "model_quantized"
    paths = [hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx") for name in names]
    (truth, theirs), (fast, integer) = (
        map(onnx_function, paths),
        (itc.compile(itc.import_onnx(p)) for p in paths),
    )
    for shape in ((1, 1), (3, 17), (2, 300)):
        ids = np.random.default_rng(0).integers(1000, 20000, shape)
        inputs = ids, np.ones_like(ids), np.zeros_like(ids)
        (expected,) = truth(*inputs)
        assert sqnr(expected, fast(*inputs)) >= 70
        assert sqnr(expected, integer(*inputs)) >= sqnr(expected, theirs(*inputs)[0]) - 0.5
