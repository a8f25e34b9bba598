"""Every op's case gives the interpreter's results in ONNX Runtime, or is refused by name."""

import numpy as np
import onnx
import pytest
from support.onnx_files import exported, op_types, run_onnx
from support.op_case import build_module
from support.op_cases import OP_CASES

import itc_mlir as itc
from itc_mlir.dialects import itc as ops
from itc_mlir.dialects.types import F32, I4, U16, dtype_of

NO_KERNEL = [
    "erf_float64",
    "mish_float64",
    "gelu_float64",
    "atan2_float64",
    "conv_float64",
    "avg_pool_3d",
]
"""Valid ONNX in float64, which ONNX Runtime does not implement."""
LEFT_OPEN = {
    *(f"reduce_{kind}_{dtype}" for kind in ("sum", "prod") for dtype in ("int32", "int64")),
    *("reduce_prod_uint8", "reduce_mean_no_terms"),
}
"""ONNX does not define integer overflow, or the mean of nothing."""
REFUSED = {
    "ONNX cannot": ("slice_int4", "broadcast_int4", "concat_int4", "max_pool_1d_int64"),
    "has no form in ONNX": (
        *("update_cache_", "cached_attention_", "paged_attention_", "packed_attention_"),
        *("bitcast_float", "bitcast_uint32_to_float32", "bitcast_int64_to_float64"),
    ),
}


def refusal(name, module):
    layers = [op for op in module.walk() if isinstance(op, ops.WeightedOp | ops.GroupedLinearOp)]
    if any(dtype_of(op.input).kind != "f" for op in layers):
        return "already lowered to integers"
    for op in module.walk():
        computed = isinstance(op, ops.ScaledOp) and ops.constant_value(op.scale) is None
        if computed or isinstance(op, ops.DynamicQuantizeOp):
            return "dynamic range"
    return next((reason for reason, starts in REFUSED.items() if name.startswith(starts)), None)


def defined(x):
    """ONNX leaves NaN in comparisons open, and the lowest integer over -1 traps."""
    if x.dtype.kind == "f":
        return np.where(np.isnan(x), 0, x)
    return np.maximum(x, np.iinfo(x.dtype).min + 1) if x.dtype in (np.int32, np.int64) else x


def assert_runs_alike(module, path, *inputs):
    for got, wanted in zip(run_onnx(path, *inputs), itc.interpret(module, *inputs), strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("name", OP_CASES)
@pytest.mark.sampled(2)
def test_op(name, tmp_path):
    module = OP_CASES[name].module()
    if reason := refusal(name, module):
        with pytest.raises(itc.ItcError, match=reason):
            exported(module, tmp_path)
        assert not list(tmp_path.iterdir())
    elif name in NO_KERNEL or name in LEFT_OPEN or "int4" in name or "bfloat16" in name:
        onnx.checker.check_model(exported(module, tmp_path), full_check=True)
    else:
        inputs = map(defined, OP_CASES[name].inputs)
        assert_runs_alike(module, exported(module, tmp_path), *inputs)


@pytest.mark.parametrize(
    ("build", "opset", "node", "is_used"),
    [
        (ops.GeluOp, 17, "Gelu", False),
        (lambda x: ops.GeluOp(x, tanh=True), 17, "Gelu", False),
        (ops.MishOp, 17, "Mish", False),
        (lambda x: ops.RmsNormOp(x, 0.1), 17, "RMSNormalization", False),
        (lambda x: ops.RmsNormOp(x, 0.1), 23, "RMSNormalization", True),
        (lambda x: ops.ReduceOp("max", x, [1]), 17, "ReduceMax", True),
        (ops.L2NormOp, 17, "LpNormalization", True),
    ],
)
def test_other_opsets(build, opset, node, is_used, tmp_path):
    x = np.random.default_rng(0).standard_normal((3, 9)).astype(F32)
    module = build_module(build, x)
    path = exported(module, tmp_path, opset=opset)
    assert onnx.load(path).opset_import[0].version == opset
    assert (node in op_types(path)) == is_used
    assert_runs_alike(module, path, x)


def test_ties_round_to_even_and_saturate(tmp_path):
    x = np.array([0.5, 1.5, 2.5, -2.5, 1e6], F32)
    grid = [ops.ConstantOp(one).result for one in (np.float32(1), np.int8(0))]
    path = exported(build_module(lambda x: ops.QuantizeOp(x, *grid), x), tmp_path)
    assert run_onnx(path, x)[0].tolist() == [0, 2, 2, -2, 127]


@pytest.mark.parametrize("dtype", [I4, U16])
@pytest.mark.parametrize(
    ("shape", "groups"), [((), ()), ((5,), ()), ((3, 1), ()), ((3, 5), ()), ((3, 3), (2, 1))]
)
def test_grids_of_every_layout(dtype, shape, groups, tmp_path):
    generator = np.random.default_rng(0)
    x = generator.standard_normal((3, 5)).astype(F32)
    arrays = generator.uniform(0.1, 0.3, shape).astype(F32), np.full(shape, 3).astype(dtype)
    grid = [ops.constant_op(array).result for array in arrays]

    def build(x):
        return ops.DequantizeOp(ops.QuantizeOp(x, *grid, *groups).result, *grid, *groups)

    module = build_module(build, x)
    assert_runs_alike(module, exported(module, tmp_path), x)
    with pytest.raises(itc.UnsupportedError, match="needs opset 21 for"):
        exported(module, tmp_path, opset=20)
