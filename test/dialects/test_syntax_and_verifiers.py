import io

import numpy as np
import pytest
from support.op_case import awkward, build_module
from support.op_cases import OP_CASES
from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, StringAttr, TensorType, i64
from xdsl.utils.exceptions import VerifyException

from itc_mlir.dialects import itc
from itc_mlir.dialects.dims import ExtentOp
from itc_mlir.dialects.types import (
    BOOL,
    F16,
    F32,
    FLOATS,
    INTEGERS,
    dtype_of,
    integer_range,
    shape_of,
    tensor_type,
)
from itc_mlir.ir.storage import parse
from itc_mlir.ir.storage.writing import write_stream


def reparsed(module, generic=False):
    stream = io.StringIO()
    write_stream(module, stream, generic=generic)
    return parse(stream.getvalue())


@pytest.fixture(scope="module")
def samples():
    """For each op, a module for each set of properties that the op cases give it."""
    by_form = {}
    for case in OP_CASES.values():
        module = case.module()
        for op in module.walk():
            if isinstance(op, itc.ItcOp):
                by_form.setdefault((op.name, len(op.operands), *op.properties), (module, op))
    return list(by_form.values())


def test_every_op_has_a_sample(samples):
    others = {itc.YieldOp, ExtentOp, itc.BindSizeOp}
    assert {type(op) for _, op in samples} == set(itc.ITC.operations) - others


@pytest.mark.parametrize("generic", [False, True])
def test_ops_round_trip_with_their_attributes(samples, generic):
    for original, _ in samples:
        module = original.clone()
        for op in module.walk():
            if isinstance(op, itc.ItcOp):
                op.attributes["note"] = StringAttr("kept")
                itc.set_layout(op, tuple(reversed(range(len(shape_of(op.results[0]))))))
        assert reparsed(module, generic).is_structurally_equivalent(module), str(module)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("generic", [False, True])
@pytest.mark.parametrize("dtype", [BOOL, *INTEGERS, *FLOATS], ids=str)
def test_constants_round_trip_bit_for_bit(dtype, generic):
    generator = np.random.default_rng(0)
    if dtype in FLOATS:
        values = generator.integers(0, 256, 200 * dtype.itemsize, np.uint8).view(dtype)
        arrays = [awkward(dtype)(generator), values[np.isfinite(values.astype(float))]]
    else:
        low, high = (0, 1) if dtype == BOOL else integer_range(dtype)
        arrays = [np.array([low, high, 0, 1], dtype)]
    for array in arrays:
        module = reparsed(build_module(lambda array=array: itc.ConstantOp(array)), generic)
        (op,) = (op for op in module.walk() if isinstance(op, itc.ConstantOp))
        np.testing.assert_array_equal(op.array.astype(float), array.astype(float))
        assert dtype not in FLOATS or op.array.tobytes() == array.tobytes()


@pytest.mark.parametrize("generic", [False, True])
@pytest.mark.parametrize("bound", [-np.inf, np.nan, -0.0, 1e-320, 1e22, 123456789.0, 0.1])
def test_real_properties_round_trip(bound, generic):
    module = build_module(lambda x: itc.ClampOp(x, bound, None), np.zeros(2, F32))
    assert reparsed(module, generic).is_structurally_equivalent(module)


def other_types(type_):
    shape, dtype = shape_of(type_), dtype_of(type_)
    shapes = [(), shape[1:], (*shape, 2), (0,) * len(shape), (-1,) * len(shape), (1,) * 40]
    others = [tensor_type(shape, other) for other in (BOOL, F16)]
    return [*(tensor_type(s, dtype) for s in shapes), *others, TensorType(StringAttr(""), shape)]


def other_properties(attribute):
    if isinstance(attribute, IntegerAttr):
        return [IntegerAttr(number, i64) for number in (-1, 0, 9, 2**62)]
    if isinstance(attribute, DenseArrayBase):
        lists = [[], [1], *([number] * len(attribute) for number in (-1, 0, 9, 2**62))]
        return [DenseArrayBase.from_list(i64, numbers) for numbers in lists]
    return [StringAttr("other")]


def is_refused(op):
    try:
        op.verify_()
    except VerifyException:
        return True
    return False


def test_verifiers_refuse_with_a_diagnostic(samples):
    for _, op in samples:
        refusals = 0
        for value in (*op.operands, *op.results):
            original = value.type
            for value._type in other_types(original):
                refusals += is_refused(op)
            value._type = original
        for name, original in list(op.properties.items()):
            for op.properties[name] in other_properties(original):
                refusals += is_refused(op)
            op.properties[name] = original
        assert refusals, op.name
