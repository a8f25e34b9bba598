import numpy as np
import pytest
from support.op_case import build_module
from support.op_cases import FAILING_CASES, OP_CASES
from xdsl.dialects import tensor
from xdsl.dialects.linalg import ops as linalg

from itc_mlir.dialects import itc
from itc_mlir.dialects.module import input_types, main_function, output_types
from itc_mlir.dialects.origin import Origin, origins
from itc_mlir.dialects.structured import NAMES
from itc_mlir.dialects.types import SIGNED, UNSIGNED, dtype_of
from itc_mlir.ir.interpreter import interpret
from itc_mlir.ir.interpreter.linalg import generic
from itc_mlir.ir.storage import load, new_context, save, verify
from itc_mlir.lowering.linalg import ConvertItcToLinalg, lower_op
from itc_mlir.support.errors import ExecutionError

TOP_LEVEL_OPS = {
    "arith.constant",
    "func.return",
    "itc.parameter",
    "linalg.fill",
    "linalg.generic",
    "tensor.collapse_shape",
    "tensor.empty",
    "tensor.expand_shape",
    "tensor.extract_slice",
    "tensor.insert_slice",
    "tensor.extract",
    "tensor.pad",
    "linalg.transpose",
    *(f"linalg.{name}" for name in NAMES if name.startswith(("conv", "depth", "pool"))),
    "linalg.matmul",
    "linalg.batch_matmul",
}


def named(*prefixes):
    return [name for name in OP_CASES if name.startswith(prefixes)]


def body_of(module):
    return list(main_function(module).body.ops)


def converted(module):
    ConvertItcToLinalg().apply(new_context(), module)
    verify(module)
    return module


def with_last_op_lowered(module):
    lower_op(body_of(module)[-2])
    verify(module)
    return module


@pytest.mark.parametrize("name", OP_CASES)
@pytest.mark.sampled(2)
def test_the_pass_keeps_the_numbers_and_the_callers_types(name):
    case = OP_CASES[name]
    original = case.module()
    module = converted(original.clone())
    case.check(interpret(module, *case.inputs))
    assert input_types(module) == input_types(original)
    assert output_types(module) == output_types(original)
    assert {op.name for op in body_of(module)} <= TOP_LEVEL_OPS
    dtypes = {dtype_of(result) for op in module.walk() for result in op.results}
    assert not dtypes & {SIGNED[0], *UNSIGNED}


@pytest.mark.parametrize(
    "name", named("scan", "scatter", "pad", "conv", "max_pool", "fused", "quantize", "add_c")
)
def test_one_op_can_be_lowered_among_others(name):
    case = OP_CASES[name]
    case.check(interpret(with_last_op_lowered(case.module()), *case.inputs))


@pytest.mark.parametrize("lower", [converted, with_last_op_lowered])
@pytest.mark.parametrize("name", FAILING_CASES)
def test_a_failed_check_names_its_origin(name, lower):
    case, message = FAILING_CASES[name]
    with pytest.raises(ExecutionError, match=message):
        interpret(lower(case.module()), *case.inputs)


@pytest.mark.parametrize("name", named("conv_grouped", "max_pool_ceil", "attention_c", "fused"))
def test_tiles_do_not_change_the_numbers(name, monkeypatch):
    monkeypatch.setattr(generic, "_MOST_ELEMENTS", 0)
    monkeypatch.setattr(generic, "_FEWEST_POINTS", 13)
    case = OP_CASES[name]
    case.check(interpret(converted(case.module()), *case.inputs))


@pytest.mark.parametrize(
    "name", named("constant", "max_parameter", "where_p", "sort_ties", "fused")
)
def test_the_lowered_module_saves_and_loads(name, tmp_path):
    case = OP_CASES[name]
    save(converted(case.module()), tmp_path / "m.mlir")
    case.check(interpret(converted(load(tmp_path / "m.mlir")), *case.inputs))


@pytest.mark.parametrize("length", [*range(1, 10), 31, 32, 33, 1000])
def test_sort_and_scatter_at_every_length(length):
    keys = np.random.default_rng(length).integers(0, 7, length)
    _, order = interpret(converted(build_module(itc.SortOp, keys)), keys)
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))
    inputs = np.zeros(9, np.int64), keys, order
    (sums,) = interpret(
        converted(build_module(lambda *a: itc.ScatterOp(*a, "sum"), *inputs)), *inputs
    )
    np.testing.assert_array_equal(sums, np.bincount(keys, order, minlength=9))


@pytest.mark.parametrize(
    ("name", "count"), [("fused_elementwise", 1), ("fused_gather", 1), ("fused_conv", 1)]
)
def test_an_epilogue_adds_at_most_one_loop_nest(name, count):
    module = converted(OP_CASES[name].module())
    assert sum(isinstance(op, linalg.GenericOp) for op in module.walk()) == count


def test_new_ops_keep_the_origin_and_the_layout():
    module, origin = OP_CASES["fused_conv"].module(), Origin("stem.conv", "model.py", 3)
    fused = body_of(module)[0]
    fused.producer.location = origin.location()
    itc.set_layout(fused, (0, 2, 3, 1))
    created = body_of(converted(module))[:-1]
    assert all(origins(inner) == [origin] for op in created for inner in op.walk())
    kinds = linalg.GenericOp, linalg.FillOp, tensor.EmptyOp
    assert {itc.layout_of(op.results[0]) for op in created if isinstance(op, kinds)} == {
        (0, 2, 3, 1)
    }
