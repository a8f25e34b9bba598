import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.edge_models import (
    PLAIN,
    eager,
    example,
    float_module,
    model_and_data,
    quantized_module,
    result_of,
)
from support.onnx_files import exported, op_types, run_onnx, tensor_names
from support.op_case import build_module

import itc_mlir as itc
from itc_mlir.cli.main import main
from itc_mlir.dialects import itc as ops
from itc_mlir.exporters.onnx import files
from itc_mlir.support.metrics import sqnr

MODELS = ("cnn", "llama")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("passes", [[], "default-pipeline"])
def test_float_agrees_with_pytorch(name, passes, tmp_path):
    module = float_module(name)
    itc.run_pipeline(module, passes)
    before = str(module)
    path = exported(module, tmp_path)
    assert str(module) == before
    np.testing.assert_allclose(run_onnx(path, *example(name))[0], eager(name), atol=1e-4)
    weights = {one.name for one in onnx.load(path).graph.initializer if ".weight" in one.name}
    assert weights and weights <= model_and_data(name)[0].state_dict().keys()


@pytest.mark.parametrize(
    ("name", "recipe", "types"),
    [
        ("cnn", ["w8a8"], {"INT8", "UINT8"}),
        ("cnn", ["w8a16"], {"INT8", "UINT16"}),
        ("cnn", ["w4a8", {"activation_bits": 4}], {"INT4", "UINT4"}),
        ("llama", ["w8a16"], {"INT8", "UINT16"}),
        ("llama", ["w4a8"], {"UINT4", "UINT8"}),
    ],
)
def test_quantized_agrees_with_the_interpreter(name, recipe, types, tmp_path):
    module = quantized_module(name, *recipe)
    path = exported(module, tmp_path)
    stored = {
        onnx.TensorProto.DataType.Name(t.data_type) for t in onnx.load(path).graph.initializer
    }
    assert types <= stored
    assert sqnr(result_of(module, name), run_onnx(path, *example(name))[0]) >= 40


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rule", [PLAIN, {"equalize": True}])
def test_names_are_unique_and_survive_quantization(name, rule, tmp_path):
    module = quantized_module(name, "w8a8", rule)
    paths = [
        exported(float_module(name), tmp_path, name="float.onnx"),
        exported(module, tmp_path, "aimet", "aimet.onnx"),
        exported(module, tmp_path, name="quantized.onnx"),
    ]
    nodes = [[(n.name, n.op_type) for n in onnx.load(path).graph.node] for path in paths]
    tensors = list(map(tensor_names, paths))
    for names in (*tensors, *([name for name, _ in graph] for graph in nodes)):
        assert len(set(names)) == len(names)
    for names in (nodes, tensors):
        assert set(names[0]) <= set(names[1]) <= set(names[2])
    assert "QuantizeLinear" not in op_types(paths[1])


def test_names_come_from_module_paths(tmp_path):
    graph = onnx.load(exported(float_module("cnn"), tmp_path)).graph
    (conv,) = [node for node in graph.node if node.name == "blocks.0.conv/conv"]
    assert conv.input == ["pool/max_pool_output", "blocks.0.conv.weight", "blocks.0.conv.bias"]
    assert conv.output == ["blocks.0.conv/conv_output"]
    assert [graph.input[0].name, graph.output[0].name] == ["image", "output_0"]


def test_a_transposed_weight_keeps_its_name(tmp_path):
    weight = ops.ParameterOp("c_fc.weight", np.ones((4, 6), np.float32)).result
    module = build_module(lambda x: ops.MatmulOp(x, weight), np.ones((2, 4), np.float32))
    (stored,) = onnx.load(exported(module, tmp_path)).graph.initializer
    assert (stored.name, stored.dims) == ("c_fc.weight", [6, 4])


@pytest.mark.parametrize("preset", [None, "w4a8"])
def test_a_large_model_has_external_data(preset, tmp_path, monkeypatch):
    module = quantized_module("llama", preset) if preset else float_module("llama")
    (expected,) = run_onnx(exported(module, tmp_path, name="whole.onnx"), *example("llama"))
    monkeypatch.setattr(files, "_MOST_INLINE_BYTES", 1000)
    path = exported(module, tmp_path)
    assert path.stat().st_size < (tmp_path / "whole.onnx").stat().st_size - 30_000
    assert (tmp_path / "model.onnx.data").exists()
    np.testing.assert_array_equal(run_onnx(path, *example("llama"))[0], expected)


def test_a_long_chain(tmp_path):
    x = np.ones(3, np.float32)
    module = build_module(ops.SinOp, x)
    *_, last, result = module.body.block.first_op.body.ops
    for _ in range(5000):
        last = ops.SinOp(last.result)
        result.parent.insert_op_before(last, result)
    result.operands = last.results
    assert op_types(exported(module, tmp_path)).count("Sin") == 5001


def test_refusals_leave_no_file(tmp_path):
    dynamic, lowered = quantized_module("llama", "w8a8-dynamic"), float_module("cnn")
    itc.run_pipeline(lowered, "default-pipeline,convert-to-kernels")
    for module, format, options, message in [
        (dynamic, "onnx", {}, r"layers\.0.* has a dynamic range"),
        (dynamic, "aimet", {}, "has a dynamic range"),
        (lowered, "onnx", {}, "itc stage"),
        (float_module("cnn"), "aimet", {}, "no encodings"),
        (float_module("cnn"), "onnx", {"opset": 9}, "from 17 to 23"),
        (float_module("cnn"), "onnx", {"version": "1.0.0"}, "has no version"),
        (float_module("cnn"), "aimet", {"version": "3"}, "must be one of 0.6.1"),
        (quantized_module("cnn"), "aimet", {"opset": 9}, "from 17 to 23"),
        (quantized_module("llama", "w4a8"), "aimet", {"version": "0.6.1"}, "q_proj.weight has"),
    ]:
        with pytest.raises(itc.ItcError, match=message):
            exported(module, tmp_path, format, **options)
    assert not list(tmp_path.iterdir())


def test_a_missing_onnx_package_is_named(tmp_path):
    itc.save(build_module(ops.SinOp, np.ones(3, np.float32)), tmp_path / "m.mlir")
    script = "import sys; sys.modules['onnx'] = None; from itc_mlir.cli.main import main; main()"
    command = [sys.executable, "-c", script, "export", "m.mlir", "-o", "m.onnx", "--format", "onnx"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "pip install onnx" in run.stderr


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    itc.save(float_module("cnn"), "m.mlir")
    exported(quantized_module("cnn", "w8a8", PLAIN), tmp_path, "aimet")
    Path("ranges.json").write_text('{"stem": {"input": [-1, 3]}}')
    given = "--encodings model.encodings --ranges ranges.json"
    command = f"export m.mlir {given} --format aimet --encodings-version 2.0.0 -o new.onnx"
    assert main(command.split()) == 0
    assert "ranges overridden: 1" in capsys.readouterr().out
    first = json.loads(Path("new.encodings").read_text())["encodings"][0]
    assert (first["name"], first["y_zero_point"]) == ("image", 64)
