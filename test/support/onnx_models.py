"""Small ONNX models from text, held to ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import itc_mlir as itc
from itc_mlir.support.metrics import sqnr

RNG = np.random.default_rng()


def reseed():
    RNG.bit_generator.state = np.random.default_rng(1).bit_generator.state


def normal(*shape, scale=1):
    return (RNG.standard_normal(shape) * scale).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def build(text, opset=17, **weights):
    imports = f'"": {opset}' + ', "com.microsoft": 1' * ("com.microsoft" in text)
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()
    )
    return model


def one_node(op, inputs, feeds, outputs=1, opset=17, **attributes):
    """`inputs` maps names to weights or to an input's axes. A name of underscores is absent."""
    domain, _, op = op.rpartition(".")
    names = ["" if not name.strip("_") else name for name in inputs]
    node = onnx.helper.make_node(
        op, names, [f"out{n}" for n in range(outputs)], domain=domain, **attributes
    )
    declared = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), inputs[name]
        )
        for name, x in feeds[0].items()
    ]
    weights = [
        numpy_helper.from_array(np.asarray(inputs[x]), x) for x in names if x and x not in feeds[0]
    ]
    results = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        for name in node.output
    ]
    imports = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph([node], "g", declared, results, weights)
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=imports)


def save(folder, model):
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def reference(path, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options).run(None, feed)


def agree(path, *feeds, floor=80, example=None):
    """One compiled model, and the interpreter, give ONNX Runtime's results for every feed."""
    module = itc.import_onnx(path, kwargs=example)
    fast = itc.compile(module)
    for feed in feeds:
        expected, results = reference(path, feed), fast(**feed)
        for got in (
            results if isinstance(results, tuple) else [results],
            itc.interpret(module, *feed.values()),
        ):
            for ours, theirs in zip(got, expected, strict=True):
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
                assert sqnr(theirs, ours) >= (floor if theirs.dtype.kind == "f" else np.inf)
    return fast
