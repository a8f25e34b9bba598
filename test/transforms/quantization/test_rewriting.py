"""The annotated form, and the integer form that is made from it."""

from pathlib import Path

import numpy as np
import pytest
from support.graphs import weights
from support.quantization import batches, ops_of, quantized
from xdsl.dialects.builtin import ModuleOp, StringAttr

import itc_mlir as itc
from itc_mlir.dialects.itc import ConvOp, FusedOp, MaxPoolOp, QuantizeOp, constant_value
from itc_mlir.dialects.module import input_types
from itc_mlir.dialects.origin import origins
from itc_mlir.dialects.types import I8, U8, dtype_of, shape_of
from itc_mlir.ir.interpreter.numerics import convert
from itc_mlir.support.metrics import sqnr

LIT = Path(__file__).parents[2] / "filecheck" / "transforms" / "quantization"
LAYERS = ["stem", "expand", "depthwise", "project", "last", "classify"]


def test_weights_and_tensors_keep_their_names():
    module = quantized("cnn")
    assert {weights(module)[f"{layer}.weight"].dtype for layer in LAYERS} == {I8}
    names = [op.attributes["itc.name"].data for op in ops_of(module, QuantizeOp)]
    assert names == [f"{layer}.input" for layer in LAYERS]


def test_siblings_share_one_quantize():
    names = [op.attributes["itc.name"].data for op in ops_of(quantized("decoder"), QuantizeOp)]
    assert names == ["a.input", "b.input", "c.input", "e.input", "f.input"]


def test_epilogues_are_as_short_as_they_can_be():
    module = quantized("cnn", passes="default-pipeline")
    kernels = {
        origins(op.producer)[0].module: " ".join(x.name[4:] for x in op.body.ops)
        for op in ops_of(module, FusedOp)
        if isinstance(op.producer, ConvOp)
    }
    plain = "conv cast mul add quantize yield"
    assert kernels["stem"] == kernels["expand"] == kernels["depthwise"] == plain
    assert kernels["project"] == "conv cast mul add cast mul add quantize yield"
    assert [dtype_of(op.input) for op in ops_of(module, MaxPoolOp)] == [U8]
    for op in ops_of(module, QuantizeOp):
        assert (constant_value(op.scale), constant_value(op.zero_point)) == (1, 0)


@pytest.mark.parametrize("name", ["cnn", "decoder"])
def test_every_op_keeps_a_location(name):
    module = quantized(name, passes="lower-quantization")
    computing = [op for op in module.walk() if op.operands and op.results]
    assert [op.name for op in computing if not origins(op)] == []


def test_a_float_layer_leaves_its_input_and_the_residual_in_float():
    module = quantized("cnn", itc.Recipe(rules=[{"module": "expand", "float": True}]))
    (pool,) = ops_of(module, MaxPoolOp)
    assert sorted(use.operation.name for use in pool.result.uses) == ["itc.add", "itc.conv"]


@pytest.mark.parametrize("preset", ["w8a8", "w4a8-dynamic"])
@pytest.mark.parametrize("passes", [None, "default-pipeline"])
def test_a_quantized_module_survives_saving(tmp_path, preset, passes):
    module, (batch,) = quantized("decoder", preset, passes), batches("decoder", 1)
    itc.save(module, tmp_path / "m.mlir")
    loaded = itc.load(tmp_path / "m.mlir")
    np.testing.assert_equal(itc.interpret(loaded, *batch), itc.interpret(module, *batch))


@pytest.mark.parametrize(
    ("passes", "message"), [(None, "quantized already"), ("default-pipeline", "before fusing")]
)
def test_a_module_at_a_later_stage_is_refused(passes, message):
    with pytest.raises(itc.InputError, match=message):
        itc.quantize(quantized("cnn", passes=passes), "w8a8-dynamic")


@pytest.mark.parametrize("stem", ["convert-to-integers", "fold-requantization"])
def test_the_lit_cases_keep_their_numbers(stem):
    for function in itc.load(LIT / f"{stem}.mlir").ops:
        main = function.clone()
        main.sym_name = StringAttr("main")
        module = ModuleOp([main])
        generator = np.random.default_rng(0)
        inputs = [generator.uniform(-99, 99, shape_of(t)) for t in input_types(module)]
        inputs = list(map(convert, inputs, map(dtype_of, input_types(module))))
        before = itc.interpret(module, *inputs)
        itc.run_pipeline(module, stem)
        for expected, got in zip(before, itc.interpret(module, *inputs), strict=True):
            if expected.dtype.kind == "f":
                assert sqnr(expected, got) > 100, function.sym_name.data
            else:
                # A tie may round the other way.
                assert np.abs(got.astype(int) - expected).max() <= 1, function.sym_name.data
                assert (got == expected).mean() > 0.9, function.sym_name.data
