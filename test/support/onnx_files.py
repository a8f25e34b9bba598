"""Exporting to ONNX, and running the file in ONNX Runtime."""

import os

import numpy as np
import onnx

import itc_mlir as itc
from itc_mlir.support.arrays import as_array

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def run_onnx(path, *inputs):
    return onnx_function(path)(*inputs)


def onnx_function(path, optimized=False, checked=True):
    """Unoptimized, the runtime computes what the file says, and fuses nothing into integers."""
    if checked:
        onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [one.name for one in session.get_inputs()]

    def run(*inputs):
        arrays = (np.asarray(as_array(x), order="C") for x in inputs)
        return session.run(None, dict(zip(names, arrays, strict=True)))

    return run


def exported(module, folder, format="onnx", name="model.onnx", **options):
    itc.export(module, folder / name, format, **options)
    return folder / name


def tensor_names(path):
    graph = onnx.load(path).graph
    named = [*graph.input, *graph.initializer]
    return [*(one.name for one in named), *(name for node in graph.node for name in node.output)]


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def saved_model(folder, text, opset=21, **weights):
    """From a graph in ONNX's own text syntax, which local functions may follow."""
    head = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]> graph '
    model = onnx.parser.parse_model(head + text)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"
