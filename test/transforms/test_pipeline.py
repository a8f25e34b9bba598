import cProfile
import pstats
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from support.graphs import IMAGE, assert_same_numbers, conv_bn_relu, op_counts, parameter, weights
from support.op_case import build_module
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region
from xdsl.passes import ModulePass

from examples.custom_pass import DivideToMultiply
from itc_mlir.compiler.pipeline import run_pipeline
from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import origins
from itc_mlir.dialects.types import F32, I64, tensor_type
from itc_mlir.ir.interpreter import interpret
from itc_mlir.support.collector import collecting_late
from itc_mlir.support.errors import ExecutionError, FormatError, InputError, ItcError
from itc_mlir.transforms.driver import apply_rules, insert_before
from itc_mlir.transforms.fusion import FuseConvRelu

ROWS = np.random.default_rng(0).standard_normal((3, 4)).astype(F32)


@pytest.mark.parametrize(
    "passes",
    [
        "fold-batch-norm,fuse-conv-relu",
        " builtin.module( func.func(fold-batch-norm{}), fuse-conv-relu )",
        ["fold-batch-norm", FuseConvRelu()],
    ],
)
def test_spellings_of_a_pipeline(passes):
    module = conv_bn_relu()
    run_pipeline(module, passes)
    assert (op_counts(module)["fused"], op_counts(module)["batch_norm"]) == (1, 0)


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("fold-batch-norm,fuse-conv-rellu", "did you mean 'fuse-conv-relu'"),
        ("builtin.module(cse", "do not balance"),
        ("cse canonicalize", "comma"),
        ("cse{depth=2}", "bad options for pass cse"),
        ([FuseConvRelu], "instance"),
        (None, "not None"),
    ],
)
def test_a_bad_pipeline_changes_nothing(passes, message):
    module = conv_bn_relu()
    with pytest.raises(InputError, match=message):
        run_pipeline(module, passes)
    assert str(module) == str(conv_bn_relu())


def test_a_pass_that_breaks_the_module_is_named():
    @dataclass(frozen=True)
    class SwapOperands(ModulePass):
        name = "swap-operands"

        def apply(self, ctx, op):
            conv = next(inner for inner in op.walk() if isinstance(inner, itc.ConvOp))
            conv.operands = conv.operands[::-1]

    with pytest.raises(FormatError, match=r"after pass swap-operands: itc\.conv at conv"):
        run_pipeline(conv_bn_relu(), [SwapOperands()])


@pytest.mark.parametrize(("divisor", "divisions"), [(4, 0), (3, 1), (0, 1), (2.0**-140, 1)])
def test_the_example_pass(divisor, divisions):
    module = build_module(lambda x: itc.DivOp(x, itc.ConstantOp(F32.type(divisor)).result), ROWS)
    assert_same_numbers(module, [DivideToMultiply()], [ROWS])
    assert op_counts(module)["div"] == divisions


def test_rules_that_never_settle_are_stopped():
    def again(op: itc.ReluOp):
        return itc.ReluOp(op.input).result

    with pytest.raises(ItcError, match=r"does not settle: again on itc\.relu at relu"):
        apply_rules(conv_bn_relu(), [again])


def test_names_survive():
    module = conv_bn_relu()
    run_pipeline(module, "default-pipeline")
    fused = next(op for op in module.walk() if isinstance(op, itc.FusedOp))
    assert [origin.module for origin in origins(fused)] == ["conv", "bn", "relu"]
    assert set(weights(module)) == {"conv.weight", "conv.bias"}


def test_a_shared_weight_is_not_altered():
    weight = parameter("w", 12, 3, 1, 1)
    original = weight.array.copy()

    def build(x):
        first, second = (itc.ConvOp(x, weight.result).result for _ in range(2))
        return itc.AddOp(itc.BatchNormOp(first, *[parameter("s", 12).result] * 4, 0).result, second)

    module = build_module(build, IMAGE)
    assert_same_numbers(module, "fuse-conv-bn-relu", [IMAGE])
    np.testing.assert_array_equal(weights(module)["w"], original)
    assert "w:scaled" in weights(module)


def test_cse_tells_namesakes_apart():
    def build(x):
        return itc.ConcatOp([parameter("w", 3, 4, seed=seed).result for seed in (0, 1, 0)], 0)

    module = build_module(build, ROWS)
    assert_same_numbers(module, "cse", [ROWS])
    assert op_counts(module)["parameter"] == 2


def test_folding_leaves_a_failure_for_run_time():
    def build(x):
        return itc.GatherOp(parameter("table", 3, 4).result, itc.ConstantOp(I64.type(3)).result, 0)

    module = build_module(build, ROWS)
    run_pipeline(module, "default-pipeline")
    with pytest.raises(ExecutionError):
        interpret(module, ROWS)


def test_the_linalg_stage_is_left_alone():
    module = conv_bn_relu()
    run_pipeline(module, "default-pipeline,convert-itc-to-linalg")
    lowered = str(module)
    run_pipeline(module, "default-pipeline")
    assert str(module) == lowered


def chain(step, length):
    type_ = tensor_type(ROWS.shape, F32)
    block = Block([end := func.ReturnOp()], arg_types=[type_])
    value = block.args[0]
    for index in range(length):
        value = step(value, block.args[0], index).result
        insert_before(end, value)
    end.operands = [value]
    return ModuleOp([func.FuncOp("main", ([type_], [type_]), Region(block))])


def _layer(value, first, index):
    product = itc.LinearOp(value, parameter("w", 4, 4, seed=index).result)
    return itc.TanhOp(itc.AddOp(product.result, first).result)


def _views(value, first, index):
    flipped = itc.TransposeOp(itc.ReshapeOp(value, (4, 3)).result, (1, 0))
    return itc.AddOp(flipped.result, itc.ConstantOp(F32.type(index + 1)).result)


def _elementwise(value, first, index):
    return itc.AddOp(itc.TanhOp(value).result, first)


@pytest.mark.parametrize("step", [_layer, _views, _elementwise])
def test_work_grows_in_proportion(step):
    def calls(length):
        module = chain(step, length)
        with cProfile.Profile() as profile:
            run_pipeline(module, "default-pipeline")
        return pstats.Stats(profile).total_calls

    calls(3)
    assert calls(200) < 11.5 * calls(20)


def test_a_long_chain_is_cut_into_loops_of_bounded_size():
    module = chain(_elementwise, 1000)
    assert_same_numbers(module, "default-pipeline", [ROWS])
    assert {len(op.members) for op in module.walk() if isinstance(op, itc.FusedOp)} == {16, 32}


def test_replaced_weights_are_freed_without_the_collector():
    module = conv_bn_relu()
    originals = [weakref.ref(op.array) for op in module.walk() if isinstance(op, itc.ParameterOp)]
    with collecting_late():
        run_pipeline(module, "simplify")
        assert originals and all(original() is None for original in originals)
