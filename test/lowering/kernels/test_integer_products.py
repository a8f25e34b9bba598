"""Integer kernels give the interpreter's exact sums, at sizes that leave every kind of edge."""

import numpy as np
import pytest
from support.op_case import build_module
from support.targets import RUNNABLE_TARGETS

from itc_mlir.compiler.backend.native import compile_native
from itc_mlir.compiler.pipeline import run_pass, run_pipeline
from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F16, F32, I4, I8, U4, U8, U16, integer_range
from itc_mlir.ir.interpreter import interpret
from itc_mlir.lowering.kernels import ConvertToKernels

PAIR_DOT_TARGETS = ["avx2", "avx512"]
TARGETS = sorted({*RUNNABLE_TARGETS, *PAIR_DOT_TARGETS, "avx512-vnni"})


def full_range(rng, dtype, *shape):
    low, high = integer_range(dtype)
    return rng.integers(low, high + 1, shape).astype(dtype)


def constant(array):
    return itc.constant_op(array).result


def compiled_and_interpreted(build, target, *inputs):
    """Kernels tiled for a target that this CPU lacks still run, in its own instructions."""
    module = build_module(build, *inputs)
    expected = interpret(module, *inputs)
    run_pipeline(module, "fuse-epilogues")
    run_pass(module, ConvertToKernels(target or "host", 2))
    runnable = target if target in RUNNABLE_TARGETS else None
    return compile_native(module, target=runnable, threads=2), expected


def native_and_interpreted(build, target, *inputs):
    executable, expected = compiled_and_interpreted(build, target, *inputs)
    return executable(*inputs), expected


def kernel_text(build, target, *inputs):
    run_pass(module := build_module(build, *inputs), ConvertToKernels(target, 2))
    return str(module)


def exact_kernels(x, weight, target, **options):
    executable, (expected,) = compiled_and_interpreted(
        lambda x: itc.ConvOp(x, constant(weight), **options), target, x
    )
    np.testing.assert_array_equal(executable(x)[0], expected, strict=True)
    return [step.kernel.rpartition("_")[0] for step in executable.program.steps]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(32))
@pytest.mark.sampled(10)
def test_convolution(seed, target):
    rng = np.random.default_rng(seed)
    dtype, weight_dtype = (U8, U16)[seed % 2], (I8, I4)[seed // 2 % 2]
    depthwise = seed % 3 == 0
    groups = int(rng.integers(2, 70) if depthwise else rng.choice([1, 1, 3]))
    inputs, outputs = (1, 1) if depthwise else rng.integers(1, 50, 2)
    weight = full_range(rng, weight_dtype, groups * outputs, inputs, *rng.integers(1, 4, 2))
    x = full_range(rng, dtype, rng.integers(1, 3), groups * inputs, *rng.integers(5, 20, 2))
    zero_point = int(full_range(rng, dtype))
    if seed >= 16:
        # As after a ReLU: mostly small, which some targets multiply in a shorter way.
        x, zero_point = np.where(rng.random(x.shape) < 0.02, x, x // 4), zero_point // 4
    options = {
        "stride": tuple(rng.integers(1, 3, 2)),
        "padding": tuple(rng.integers(0, 3, 4)),
        "dilation": tuple(rng.integers(1, 3, 2)),
        "groups": groups,
        "zero_point": zero_point,
    }
    exact_kernels(x, weight, target, **options)


def at_the_limit_of_headroom(rng, channels, runs, length):
    """In each half of a block, the weights' magnitudes sum to 255, and no pair's to over 128."""
    blocks = rng.multinomial(255, [1 / 8] * 8, (channels, runs, -(-length // 16), 2))
    blocks[0], blocks[1] = [64, 64, 0, 0, 0, 0, 64, 63], [-128, 0, 0, -127, 0, 0, 0, 0]
    blocks[2], blocks[3] = [127, -128, 0, 0, 0, 0, 0, 0], -blocks[3]
    blocks[4::2] *= rng.choice([-1, 1], blocks[4::2].shape)
    by_step = blocks.reshape(*blocks.shape[:-1], 4, 2).swapaxes(-3, -2)
    return by_step.reshape(channels, runs, -1)[..., :length].astype(I8)


@pytest.mark.parametrize("target", PAIR_DOT_TARGETS)
@pytest.mark.parametrize("inputs", [3, 16, 37])
@pytest.mark.parametrize(
    ("size", "runs", "options"),
    [
        ((1, 1), 1, {}),
        ((2, 3), 2, {"padding": (1, 1, 1, 1), "stride": (1, 2)}),
        ((2, 3), 6, {"dilation": (1, 2)}),
        ((2, 3), 6, {"groups": 2}),
    ],
)
@pytest.mark.parametrize("excess", [0, 1])
@pytest.mark.sampled(8)
def test_sums_in_16_bits_only_while_none_can_overflow(excess, size, runs, options, inputs, target):
    rng, groups = np.random.default_rng(inputs), options.get("groups", 1)
    weight = at_the_limit_of_headroom(rng, 38, runs, size[0] * size[1] * inputs // runs)
    weight[0, 0, 0] += excess
    weight = np.ascontiguousarray(weight.reshape(38, *size, inputs).transpose(0, 3, 1, 2))
    x = full_range(rng, U8, 4, groups * inputs, 6, 11)
    x[0], x[1], x[2] = 0, 255, x[2] // 128 * 255

    def build(x):
        return itc.ConvOp(x, constant(weight), zero_point=inputs * 6, **options)

    np.testing.assert_array_equal(*native_and_interpreted(build, target, x))
    assert ("u8-halves" in kernel_text(build, target, x)) == (not excess)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("taps", range(1, 10))
@pytest.mark.sampled(16)
def test_depthwise_window_at_every_place_in_a_word(taps, stride, target):
    rng = np.random.default_rng([taps, stride])
    channels, rows, width = rng.integers([2, 1, 9], [90, 6, 45])
    x, weight = (
        full_range(rng, U8, 2, channels, 6, width),
        full_range(rng, I8, channels, 1, rows, taps),
    )
    options = {
        "stride": (1, stride),
        "padding": tuple(rng.integers(0, 5, 4)),
        "groups": int(channels),
    }
    assert exact_kernels(x, weight, target, zero_point=taps * 28, **options)[0] == "depthwise"


@pytest.mark.parametrize("target", PAIR_DOT_TARGETS)
@pytest.mark.parametrize("taps", [514, 517])
@pytest.mark.sampled(2)
def test_a_long_depthwise_sum_outgrows_a_float(taps, target):
    x, weight = np.full((1, 3, 1, 520), 255, U8), np.full((3, 1, 1, taps), -128, I8)
    weight[..., 0] = -127
    exact_kernels(x, weight, target, groups=3)


@pytest.mark.parametrize("target", [*PAIR_DOT_TARGETS, "avx512-vnni"])
@pytest.mark.parametrize(
    ("shape", "channels", "padding", "zero_point"),
    [
        ((1, 64, 16, 16), 64, (1, 1, 1, 1), 0),
        ((2, 96, 11, 15), 70, (1, 1, 1, 1), 131),
        ((1, 128, 18, 21), 96, (0, 2, 0, 2), 255),
    ],
)
@pytest.mark.parametrize("extreme", [False, True])
@pytest.mark.sampled(3)
def test_winograd_is_exact(extreme, shape, channels, padding, zero_point, target):
    rng = np.random.default_rng(channels)
    x, weight = full_range(rng, U8, *shape), full_range(rng, I8, channels, shape[1], 3, 3)
    if extreme:
        x, weight = x // 128 * 255, (weight // 127).clip(-1, 0) ^ 127
    kernels = exact_kernels(x, weight, target, padding=padding, zero_point=zero_point)
    # Beside a four-way dot product, the transforms pay only for many channels.
    assert "winograd" in kernels or (target not in PAIR_DOT_TARGETS and shape[1] < 128)


@pytest.mark.parametrize("target", PAIR_DOT_TARGETS)
@pytest.mark.parametrize(
    ("value", "fits"), [(114, True), (-114, True), (115, False), (-115, False)]
)
@pytest.mark.sampled(2)
def test_winograd_declines_sums_beyond_26_bits(value, fits, target):
    x, weight = np.full((1, 128, 18, 18), 255, U8), np.full((64, 128, 3, 3), value, I8)
    assert ("winograd" in exact_kernels(x, weight, target)) == fits


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("features", [2, 23, 64, 150])
@pytest.mark.parametrize("weight_dtype", [I8, I4])
@pytest.mark.parametrize("pair", [(128, 128), (128, 129), (255, 2), (255, 255)])
@pytest.mark.sampled(8)
def test_one_large_pair_among_small_inputs_does_not_saturate(pair, weight_dtype, features, target):
    """Each row has its pair at another place. The first two outputs have extreme weights."""
    rng = np.random.default_rng(features)
    x = rng.integers(0, 2, (features - 1, features)).astype(U8)
    for row in range(len(x)):
        x[row, row : row + 2] = pair
    # Rows of zeros keep each tile to one large pair, so that no other can send it the slow way.
    x = np.pad(x[:, None], [(0, 0), (0, 31), (0, 0)])
    weight = full_range(rng, weight_dtype, 19, features)
    weight[0], weight[1] = integer_range(weight_dtype)
    (got,), _ = native_and_interpreted(lambda x: itc.LinearOp(x, constant(weight)), target, x)
    np.testing.assert_array_equal(got, x.astype(int) @ weight.astype(int).T)


@pytest.mark.parametrize("target", TARGETS)
def test_16_bit_sums_go_beyond_32_bits(target):
    x, weight = np.full((2, 4096), 65535, U16), np.full((17, 4096), -128, I8)
    (got,), _ = native_and_interpreted(lambda x: itc.LinearOp(x, constant(weight)), target, x)
    assert (got == -128 * 65535 * 4096).all()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("channels", [5, 16, 32, 64, 117])
@pytest.mark.parametrize("is_bounded", [False, True])
@pytest.mark.sampled(4)
def test_requantized_bytes_saturate_and_keep_their_order(is_bounded, channels, target):
    """With small gains no sum can pass 32 bits, so the kernel does not guard against that."""
    rng = np.random.default_rng(channels)
    x = full_range(rng, U8, 9, channels)
    gains = rng.choice([1, 1, 1, 2, -1, 300, -300, 2**30, -(2**30)], channels).astype(F32)
    gains, weight = (gains.clip(-127, 127) / 256, 127) if is_bounded else (gains, 1)

    def build(x):
        sums = itc.LinearOp(x, constant(np.eye(channels, dtype=I8) * weight)).result
        scaled = itc.MulOp(itc.CastOp(sums, F32).result, constant(gains)).result
        return itc.QuantizeOp(scaled, constant(np.ones((), F32)), constant(np.zeros((), U8)))

    (got,), _ = native_and_interpreted(build, target, x)
    np.testing.assert_array_equal(
        got, np.clip((x * gains * weight).round(), 0, 255).astype(U8), strict=True
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(3)
def test_grouped_linear(seed, target):
    rng = np.random.default_rng(seed)
    dtype, weight_dtype = (I8, I8, U8)[seed % 3], (I8, U4, I4, U8)[seed % 4]
    rows, channels = (1, 37, 5)[seed // 4], int(rng.integers(1, 150))
    groups, size = int(rng.integers(1, 6)), int(rng.choice([8, 32, 72]))
    x = full_range(rng, dtype, rows, groups * size)
    x_scale = rng.uniform(0.5, 1, (rows, groups) if dtype == I8 else ()).astype(F32)
    scale = rng.uniform(0.01, 0.02, (channels, groups if seed % 5 else 1))
    weights = (
        full_range(rng, weight_dtype, channels, groups * size),
        scale.astype(F16 if seed % 2 else F32).astype(F32),
        full_range(rng, weight_dtype, *((channels, groups) if seed % 2 else ())),
    )
    zero = 0 if dtype == I8 else 77
    (got,), (expected,) = native_and_interpreted(
        lambda *given: itc.GroupedLinearOp(*given, *map(constant, weights), size, zero),
        target,
        x,
        x_scale,
    )
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6 * np.abs(expected).max())
