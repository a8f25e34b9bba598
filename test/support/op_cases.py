"""Small modules built straight from `itc` ops, for checking every stage against PyTorch.

module = case.module()
case.check(run(module, *case.inputs))
"""

import operator
from functools import partial

import numpy as np
import scipy.linalg
import torch
import torch.nn.functional as F
from support.op_case import (
    FAILING_CASES,
    INF,
    NAN,
    OP_CASES,
    OpCase,
    awkward,
    case,
    column,
    constant,
    positive,
    random,
    unsigned,
)
from support.packed_cases import packed_cases
from support.paged_cases import paged_cases
from support.recurrent_cases import recurrent_cases

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.elementwise import BITS, NUMBERS, ORDERED, REALS, WHOLES
from itc_mlir.dialects.itc.quantization import QUANTIZED
from itc_mlir.dialects.origin import Origin
from itc_mlir.dialects.types import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    I4,
    I8,
    I16,
    I32,
    I64,
    U4,
    U8,
    U16,
    U32,
    U64,
    integer_range,
)

__all__ = ["FAILING_CASES", "OP_CASES"]

_ON_UINT64 = {
    itc.AbsOp: unsigned(np.abs),
    itc.ReluOp: unsigned(np.copy),
    itc.MaximumOp: unsigned(np.maximum),
    itc.MinimumOp: unsigned(np.minimum),
    itc.DivOp: unsigned(np.floor_divide),
    itc.RemOp: unsigned(np.remainder),
}


def _typed_case(op, dtype, reference, *inputs):
    reference = _ON_UINT64.get(op, reference) if dtype == U64 else reference
    case(f"{op.name.removeprefix('itc.')}_{dtype}", op, reference, *inputs)


def _unary_cases():
    functions = {
        itc.SigmoidOp: torch.sigmoid,
        itc.SiluOp: F.silu,
        itc.MishOp: F.mish,
        itc.ReluOp: lambda x: x.clamp(min=0),
    }
    for op in itc.ITC.operations:
        if issubclass(op, itc.UnaryOp) and op not in (itc.GeluOp, itc.ClampOp, itc.CheckIndexOp):
            name = op.name.removeprefix("itc.")
            for dtype in op.DTYPES:
                _typed_case(op, dtype, functions.get(op) or getattr(torch, name), awkward(dtype))
    for dtype in REALS:
        wide = random(3, 19, dtype=dtype, low=-9, high=9)
        case(f"gelu_{dtype}", itc.GeluOp, F.gelu, wide)
        tanh = partial(F.gelu, approximate="tanh")
        case(f"gelu_tanh_{dtype}", partial(itc.GeluOp, tanh=True), tanh, wide)
    for low, high in [(0, 6), (None, 0.3), (-0.1, None), (2, 1)]:
        clamp = partial(torch.clamp, min=low, max=high)
        case(f"clamp_{low}_{high}", partial(itc.ClampOp, low=low, high=high), clamp, awkward(F32))
    case("exp_rank_0", itc.ExpOp, torch.exp, random())
    case("exp_empty", itc.ExpOp, torch.exp, random(2, 0, 3))


def _binary_cases():
    for op, function, dtypes in [
        (itc.AddOp, torch.add, NUMBERS),
        (itc.SubOp, torch.sub, NUMBERS),
        (itc.MulOp, torch.mul, NUMBERS),
        (itc.DivOp, torch.div, REALS),
        (itc.RemOp, torch.fmod, REALS),
        (itc.PowOp, torch.pow, REALS),
        (itc.Atan2Op, torch.atan2, REALS),
        (itc.MaximumOp, torch.maximum, ORDERED),
        (itc.MinimumOp, torch.minimum, ORDERED),
        (itc.AndOp, torch.bitwise_and, BITS),
        (itc.OrOp, torch.bitwise_or, BITS),
        (itc.XorOp, torch.bitwise_xor, BITS),
    ]:
        for dtype in dtypes:
            _typed_case(op, dtype, function, column(awkward(dtype)), awkward(dtype))
    for dtype in WHOLES:
        divisors = np.array([1, 2, 7, 100, -3, 0]).astype(dtype)
        divisors[-1] = integer_range(dtype)[1]
        operands = column(awkward(dtype)), divisors
        _typed_case(itc.DivOp, dtype, partial(torch.div, rounding_mode="trunc"), *operands)
        _typed_case(itc.RemOp, dtype, torch.fmod, *operands)
    lowest = np.array([-(2**31), 5], I32), np.array([-1, -1], I32)
    case("div_lowest_by_minus_one", itc.DivOp, lambda x, y: -x, *lowest)
    case("rem_lowest_by_minus_one", itc.RemOp, lambda x, y: x * 0, *lowest)
    for predicate in itc.CompareOp.PREDICATES:
        for dtype in (F32, I64, U8, U64, BOOL):
            build, function = partial(itc.CompareOp, predicate), getattr(torch, predicate)
            function = unsigned(getattr(operator, predicate)) if dtype == U64 else function
            case(f"{predicate}_{dtype}", build, function, column(awkward(dtype)), awkward(dtype))
    for dtype in (F32, BF16, I64, BOOL):
        choices = random(3, 1, 5, dtype=dtype), random(dtype=dtype)
        case(f"where_{dtype}", itc.WhereOp, torch.where, random(7, 1, dtype=BOOL), *choices)
    case("add_rank_0", itc.AddOp, torch.add, random(), random())
    case("add_empty", itc.AddOp, torch.add, random(0, 3), random(1, 3))
    case("mul_by_itself", lambda x: itc.MulOp(x, x), torch.square, random(5, 3))
    case(
        "add_constant",
        lambda x: itc.AddOp(x, constant([200], U8)),
        lambda x: x + 200,
        random(9, dtype=U8),
    )
    table = np.arange(200, 236).astype(U8)
    case(
        "max_parameter",
        lambda x: itc.MaximumOp(x, constant(table, U8)),
        lambda x: x.maximum(torch.from_numpy(table)),
        random(36, dtype=U8),
    )
    mask = np.arange(150) % 3 == 0
    case(
        "where_parameter",
        lambda x: itc.WhereOp(constant(mask, BOOL), x, constant(-INF)),
        lambda x: x.masked_fill(~torch.from_numpy(mask), -INF),
        random(150),
    )
    for dtype, values in [
        (F32, [NAN, -INF, 1234567, -0.0]),
        (BF16, [1.5, -3]),
        (BOOL, [1, 0]),
        (U4, [15, 1]),
    ]:
        case(
            f"constant_{dtype}",
            lambda values=values, dtype=dtype: constant(values, dtype).op,
            partial(torch.tensor, values),
        )


def _cast_cases():
    pairs = [(F32, other) for other in (F16, BF16, F64, BOOL, *WHOLES)]
    pairs += [(b, a) for a, b in pairs]
    pairs += [
        (I64, U8),
        (I8, U16),
        (U8, I32),
        (U8, I8),
        (BOOL, I64),
        (I16, BOOL),
        (F16, BF16),
        (F64, I32),
        (I4, I32),
        (U4, F32),
        (U32, I64),
        (I8, U64),
        (U64, U32),
    ]
    for source, target in pairs:
        truncates = source in FLOATS and target in WHOLES
        values = random(37, dtype=source, low=-300, high=300) if truncates else awkward(source)
        result = torch.int64 if target in (U16, U32, U64) else getattr(torch, str(target))
        cast = partial(torch.Tensor.to, dtype=result)
        if source == U64:
            cast = unsigned(operator.methodcaller("astype", target))
        case(f"cast_{source}_to_{target}", partial(itc.CastOp, dtype=target), cast, values)
    for source, target in (F32, I32), (U32, F32), (F64, U64), (I64, F64), (I8, U8), (U16, I16):
        case(
            f"bitcast_{source}_to_{target}",
            partial(itc.BitcastOp, dtype=target),
            lambda x, a=source, b=target: torch.from_numpy(x.numpy().astype(a).view(b)),
            awkward(source),
        )


def _movement_cases():
    def counted(x):
        return itc.AddOp(x, itc.ArangeOp((19,), -3).result)

    case("arange", counted, lambda x: x + torch.arange(-3, 16), np.arange(19))
    for before, after in [
        ((2, 3, 4), (6, 4)),
        ((6, 4), (2, 3, 1, 4)),
        ((2, 3, 4), (4, 3, 2)),
        ((1, 1), (1,)),
        ((), (1, 1)),
        ((1, 1), ()),
        ((1, 6, 1, 5), (3, 2, 5, 1)),
        ((2, 0), (0, 5)),
        ((3, 5), (3, 5)),
    ]:
        name = f"reshape_{'x'.join(map(str, before))}_to_{'x'.join(map(str, after))}"
        case(
            name,
            partial(itc.ReshapeOp, shape=after),
            partial(torch.reshape, shape=after),
            random(*before),
        )
    for dtype in (F32, F16, I64, U8, BOOL, I4):
        x = random(3, 7, 5, dtype=dtype)
        case(
            f"transpose_{dtype}",
            lambda x: itc.TransposeOp(x, (2, 0, 1)),
            lambda x: x.permute(2, 0, 1),
            x,
        )
        case(
            f"slice_{dtype}",
            lambda x: itc.SliceOp(x, (1, 0, 2), (1, 3, 2), (1, 3, 2)),
            lambda x: x[1:2, ::3, 2::2],
            x,
        )
        case(
            f"broadcast_{dtype}",
            lambda x: itc.BroadcastOp(x, (2, 3, 7)),
            lambda x: x.expand(2, 3, 7),
            random(3, 1, dtype=dtype),
        )
        case(
            f"concat_{dtype}",
            lambda x, y, z: itc.ConcatOp([x, y, z, x], 1),
            lambda x, y, z: torch.cat([x, y, z, x], 1),
            x,
            random(3, 0, 5, dtype=dtype),
            random(3, 2, 5, dtype=dtype),
        )
        case(
            f"pad_{dtype}",
            lambda x, fill: itc.PadOp(x, fill, (0, 2, 1), (1, 0, 3)),
            lambda x, fill: F.pad(x, (1, 3, 2, 0, 0, 1), value=fill.item()),
            x,
            random(dtype=dtype, low=1, high=7),
        )
    case(
        "pad_empty",
        lambda x: itc.PadOp(x, constant(-INF), (1, 0), (2, 1)),
        lambda x: torch.full((3, 4), -INF),
        random(0, 3),
    )
    case("slice_empty", lambda x: itc.SliceOp(x, (3,), (0,)), lambda x: x[3:], random(3))
    case("transpose_rank_0", lambda x: itc.TransposeOp(x, ()), lambda x: x, random())
    case("broadcast_rank_0", lambda x: itc.BroadcastOp(x, (5,)), lambda x: x.expand(5), random())


def _torch_conv(x, weight, bias=None, *, padding=(), zero_point=0, **options):
    rank = x.ndim - 2
    if not x.is_floating_point():
        x, weight = x.double() - zero_point, weight.double()
    pads = [n for axis in reversed(range(len(padding) // 2)) for n in padding[axis::rank]]
    return getattr(F, f"conv{rank}d")(F.pad(x, pads), weight, bias, **options)


def _conv_cases():
    for name, (shape, filters, options) in {
        "plain": ((2, 3, 7, 9), (5, 3, 3, 3), {}),
        "pointwise": ((1, 19, 5, 5), (21, 19, 1, 1), {"stride": (2, 2)}),
        "strided": (
            (1, 3, 11, 8),
            (4, 3, 3, 2),
            {"stride": (2, 3), "padding": (1, 0, 2, 1), "dilation": (2, 1)},
        ),
        "grouped": ((2, 6, 5, 5), (9, 2, 3, 3), {"groups": 3, "padding": (1, 1, 1, 1)}),
        "depthwise": (
            (1, 5, 7, 7),
            (5, 1, 3, 3),
            {"groups": 5, "padding": (1, 1, 1, 1), "stride": (2, 2)},
        ),
        "multiplier": ((1, 3, 5, 4), (6, 1, 2, 2), {"groups": 3}),
        "filter_per_group": ((1, 6, 5, 4), (2, 3, 2, 2), {"groups": 2}),
        "one_pixel": ((1, 1, 1, 1), (1, 1, 3, 3), {"padding": (1, 1, 1, 1)}),
        "1d": ((2, 3, 17), (4, 3, 5), {"stride": (2,), "padding": (2, 1)}),
        "3d": ((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), {"padding": (1, 0, 1, 0, 1, 1)}),
        "empty_batch": ((0, 3, 5, 5), (2, 3, 3, 3), {}),
    }.items():
        build, reference = partial(itc.ConvOp, **options), partial(_torch_conv, **options)
        case(f"conv_{name}", build, reference, random(*shape), random(*filters), random(filters[0]))
        case(
            f"conv_{name}_uint8",
            partial(build, zero_point=131),
            partial(reference, zero_point=131),
            random(*shape, dtype=U8),
            random(*filters, dtype=I8),
        )
    case(
        "conv_float64",
        itc.ConvOp,
        _torch_conv,
        random(1, 2, 5, 5, dtype=F64),
        random(3, 2, 2, 2, dtype=F64),
    )
    options = {"padding": (1, 1, 1, 1), "zero_point": 40000}
    case(
        "conv_uint16_int4",
        partial(itc.ConvOp, **options),
        partial(_torch_conv, **options),
        random(1, 9, 5, 5, dtype=U16),
        random(3, 9, 3, 3, dtype=I4),
    )


def _product_cases():
    for half in (F16, BF16):
        weight = random(21, 38, dtype=half)(np.random.default_rng(0))
        case(
            f"linear_{half}_weight",
            lambda x, weight=weight: itc.LinearOp(x, itc.ParameterOp("w", weight).result),
            lambda x, weight=weight: x @ torch.from_numpy(weight.astype(F32)).T,
            random(5, 38),
        )
    for name, (shape, outputs) in {
        "matrix": ((7, 19), 21),
        "vector": ((19,), 1),
        "batched": ((2, 3, 5), 4),
        "no_features": ((3, 0), 2),
        "no_rows": ((0, 3), 2),
    }.items():
        case(
            f"linear_{name}",
            itc.LinearOp,
            F.linear,
            random(*shape),
            random(outputs, shape[-1]),
            random(outputs),
        )
    case("linear_float64", itc.LinearOp, F.linear, random(3, 5, dtype=F64), random(4, 5, dtype=F64))
    build = partial(itc.LinearOp, zero_point=3)

    def integer_linear(x, weight):
        return (x.long() - 3) @ weight.long().T

    for x, weight in [(U8, I8), (U8, I4), (U16, I8)]:
        case(
            f"linear_{x}_{weight}",
            build,
            integer_linear,
            random(5, 37, dtype=x),
            random(9, 37, dtype=weight),
        )
    for dtype in (U8, U16):
        extreme = (
            np.full((2, 3001), integer_range(dtype)[1] - 1, dtype),
            np.full((3, 3001), -127, I8),
        )
        case(f"linear_{dtype}_beyond_float32", build, integer_linear, *extreme)
    for dtype in (F32, F64, I8, I32, I64, U8):
        case(
            f"matmul_{dtype}",
            itc.MatmulOp,
            torch.matmul,
            random(2, 1, 3, 7, dtype=dtype),
            random(4, 7, 5, dtype=dtype),
        )
    case("matmul_no_terms", itc.MatmulOp, torch.matmul, random(3, 0), random(0, 2))
    case("matmul_outer", itc.MatmulOp, torch.matmul, random(3, 1), random(1, 2))


def _attention_cases():
    def attention(name, key_heads=4, keys=7, mask=(), dtype=F32, causal=False):
        def reference(*operands):
            return F.scaled_dot_product_attention(
                *operands, is_causal=causal, scale=0.3, enable_gqa=True
            )

        shapes = (2, 4, 5, 6), (2, key_heads, keys, 6), (2, key_heads, keys, 3)
        build = partial(itc.AttentionOp, scale=0.3, causal=causal)
        case(
            f"attention_{name}", build, reference, *(random(*s, dtype=dtype) for s in shapes), *mask
        )

    blind = np.tri(5, 7, -1, dtype=BOOL)
    attention("plain")
    attention("float64", dtype=F64)
    attention("causal", causal=True)
    attention("shared_heads", key_heads=2, mask=[random(4, 5, 7)])
    attention("boolean_mask", mask=[random(2, 1, 1, 7, dtype=BOOL)])
    attention("blind_query", mask=[blind])
    attention("no_keys", keys=0)
    case(
        "attention_nan_if_blind",
        partial(itc.AttentionOp, scale=1, nan_if_blind=True),
        lambda q, k, v, mask: (q @ k.mT).masked_fill(~mask, -INF).softmax(-1) @ v,
        random(1, 2, 5, 4),
        random(1, 2, 7, 4),
        random(1, 2, 7, 4),
        blind,
    )
    case(
        "rotary",
        itc.RotaryOp,
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 3:], x[..., :3]], -1) * sin,
        random(2, 3, 5, 6),
        random(1, 5, 6),
        random(5, 6),
    )


def _normalization_cases():
    for dtype in REALS:
        x, vector = random(2, 5, 3, 7, dtype=dtype), random(5, dtype=dtype)
        case(
            f"batch_norm_{dtype}",
            partial(itc.BatchNormOp, epsilon=0.01),
            partial(F.batch_norm, eps=0.01),
            x,
            vector,
            positive(5, dtype=dtype),
            vector,
            vector,
        )
        for axis in (1, 3):
            case(
                f"softmax_{dtype}_{axis}",
                partial(itc.SoftmaxOp, axis=axis),
                partial(torch.softmax, dim=axis),
                x,
            )
    for name, x in {
        "rows": random(3, 2, 37),
        "float64": random(7, dtype=F64),
        "long": random(2, 5001),
        "one": random(3, 1),
        "empty": random(0, 4),
    }.items():
        for op, function in [(itc.LayerNormOp, F.layer_norm), (itc.RmsNormOp, F.rms_norm)]:
            case(
                f"{function.__name__}_{name}",
                partial(op, epsilon=0.01),
                lambda x, function=function: function(x, x.shape[-1:], eps=0.01),
                x,
            )
        case(f"l2_norm_{name}", itc.L2NormOp, partial(F.normalize, dim=-1), x)
    case("l2_norm_zeros", itc.L2NormOp, F.normalize, np.array([[0, 0], [3, -4]], F32))
    rows = np.array([[1000, 999, -INF], [-INF] * 3, [NAN, 0, 1], [INF, 0, 1]], F32)
    case("softmax_extremes", partial(itc.SoftmaxOp, axis=1), partial(torch.softmax, dim=1), rows)


def _pooling_cases():
    def window(size, stride, padding, dilation=1, ceil_mode=False, rank=2):
        columns = size, stride, dilation, padding, padding
        return itc.Window(*((value,) * rank for value in columns), ceil_mode)

    for name, options in {
        "plain": (2, 2, 0),
        "padded": (3, 2, 1),
        "dilated": (2, 1, 1, 2),
        "ceil": (3, 3, 1, 1, True),
    }.items():
        case(
            f"max_pool_{name}",
            partial(itc.MaxPoolOp, window=window(*options)),
            lambda x, options=options: F.max_pool2d(x, *options),
            random(2, 3, 9, 8),
        )
    for dtype in (F32, F64, I8, U8, I64):
        case(
            f"max_pool_1d_{dtype}",
            partial(itc.MaxPoolOp, window=window(3, 2, 1, rank=1)),
            lambda x: F.max_pool2d(x[:, :, None], (1, 3), (1, 2), (0, 1))[:, :, 0],
            lambda generator, dtype=dtype: awkward(dtype)(generator)[None, None],
        )
    for ceil_mode, counted, divisor in [
        (False, True, None),
        (False, False, None),
        (True, True, None),
        (True, False, 5),
    ]:
        build = partial(
            itc.AvgPoolOp,
            window=window(3, 2, 1, 1, ceil_mode),
            count_padding=counted,
            divisor=divisor,
        )
        options = 3, 2, 1, ceil_mode, counted, divisor
        case(
            f"avg_pool_{ceil_mode}_{counted}_{divisor}",
            build,
            lambda x, options=options: F.avg_pool2d(x, *options),
            random(2, 3, 8, 7),
        )
    case(
        "avg_pool_3d",
        partial(itc.AvgPoolOp, window=window(2, 2, 0, rank=3)),
        lambda x: F.avg_pool3d(x, 2),
        random(1, 2, 5, 4, 6, dtype=F64),
    )
    for space, size in [
        ((7, 7), (1, 1)),
        ((6, 8), (3, 2)),
        ((7, 10), (3, 4)),
        ((3, 2), (5, 3)),
        ((11,), (4,)),
        ((3, 4, 5), (2, 2, 2)),
        ((70, 71), (1, 1)),
    ]:
        pool = partial(getattr(F, f"adaptive_avg_pool{len(size)}d"), output_size=size)
        case(
            f"adaptive_avg_pool_{'x'.join(map(str, space + size))}",
            partial(itc.AdaptiveAvgPoolOp, size=size),
            pool,
            random(2, 3, *space),
        )


def _reduction_cases():
    functions = {
        "sum": torch.sum,
        "prod": torch.prod,
        "max": torch.amax,
        "min": torch.amin,
        "mean": torch.mean,
    }
    running = {
        "sum": torch.cumsum,
        "prod": torch.cumprod,
        "max": lambda *a: torch.cummax(*a)[0],
        "min": lambda *a: torch.cummin(*a)[0],
    }

    def reduce(name, kind, axes, x):
        def reference(x):
            for axis in axes:
                x = functions[kind](x, axis, keepdim=True)
            return x

        case(f"reduce_{kind}_{name}", partial(itc.ReduceOp, kind, axes=axes), reference, x)

    for kind in itc.ReduceOp.KINDS:
        extreme = kind in ("max", "min")
        for dtype in REALS if kind == "mean" else (F32, F64, I32, I64, U8, *[BOOL] * extreme):
            x = random(3, 7, 5, dtype=dtype)
            reduce(dtype, kind, (0, 2), x)
            if kind in running:
                case(
                    f"scan_{kind}_{dtype}",
                    partial(itc.ScanOp, kind, axis=1),
                    lambda x, kind=kind: running[kind](x, 1),
                    x,
                )
            if extreme:
                find = partial(getattr(torch, f"arg{kind}"), dim=1, keepdim=True)
                case(
                    f"arg_{kind}_{dtype}",
                    partial(itc.ArgReduceOp, kind, axis=1),
                    lambda x, find=find: find(x * 1),
                    x,
                )
        reduce("middle", kind, (1,), random(2, 5, 19))
        reduce("nan", kind, (0,), awkward(F32))
        if extreme:
            rows = np.array([[1, NAN, 5, NAN], [2, 7, 7, 2], [-INF] * 4, [INF] * 4], F32)
            find = partial(getattr(torch, f"arg{kind}"), dim=1, keepdim=True)
            case(f"arg_{kind}_ties", partial(itc.ArgReduceOp, kind, axis=1), find, rows)
            case(
                f"scan_{kind}_nan",
                partial(itc.ScanOp, kind, axis=0),
                lambda x, kind=kind: running[kind](x, 0),
                awkward(F32),
            )
        else:
            reduce("no_terms", kind, (1,), random(3, 0))
    reduce("long", "sum", (0,), positive(300_001))
    reduce("long", "mean", (0, 1), positive(301, 1001))


def _sort_cases():
    inputs = {str(dtype): awkward(dtype) for dtype in (F32, F64, I8, I64, U8, BOOL)}
    inputs |= {
        "ties": random(2, 3, 16, dtype=I32, low=0, high=3),
        "one": random(3, 1),
        "empty": random(3, 0),
    }
    for name, x in inputs.items():
        for descending in (False, True):
            case(
                f"sort_{name}{'_descending' * descending}",
                partial(itc.SortOp, descending=descending),
                partial(torch.sort, descending=descending, stable=True),
                x,
            )


def _indexing_cases():
    def take(x, indices, axis):
        return x[(slice(None),) * axis + (indices.long(),)]

    for dtype, axis, shape in [
        (F32, 0, (2, 3)),
        (I64, 1, (7,)),
        (BOOL, 2, (4,)),
        (BF16, 1, ()),
        (U8, 0, (0,)),
    ]:
        case(
            f"gather_{dtype}",
            partial(itc.GatherOp, axis=axis),
            partial(take, axis=axis),
            random(5, 5, 5, dtype=dtype),
            random(*shape, dtype=I32 if axis else I64, low=0, high=4),
        )
    case(
        "gather_constant_index",
        lambda x: itc.GatherOp(x, constant(2, I64), 0),
        lambda x: x[2],
        random(3),
    )
    case(
        "check_index_wrap",
        partial(itc.CheckIndexOp, bound=5, wrap=True),
        lambda i: i % 5,
        np.arange(-5, 5, dtype=I32),
    )

    def scatter(x, indices, updates, combine):
        functions = {
            "replace": lambda old, new: new,
            "sum": torch.add,
            "prod": torch.mul,
            "max": torch.maximum,
            "min": torch.minimum,
        }
        for index, update in zip(indices, updates, strict=True):
            x[index] = functions[combine](x[index], update)
        return x

    for combine in itc.ScatterOp.COMBINES:
        for dtype, row, count in [(F32, (2, 3), 9), (U8, (), 9), (I64, (3,), 0)]:
            case(
                f"scatter_{combine}_{dtype}",
                partial(itc.ScatterOp, combine=combine),
                partial(scatter, combine=combine),
                random(5, *row, dtype=dtype),
                random(count, dtype=I64, low=0, high=3),
                random(count, *row, dtype=dtype),
            )


def _quantization_cases():
    def per_element(table, x, group):
        return table if group is None else table.repeat_interleave(group, 1)[:, : x.shape[1]]

    def quantize(x, scale, zero, dtype, group=None):
        steps = (x / per_element(scale, x, group)).round() + per_element(zero, x, group)
        return steps.nan_to_num(-INF).clamp(*integer_range(dtype))

    def dequantize(x, scale, zero, group=None):
        return (x.float() - per_element(zero, x, group)) * per_element(scale, x, group)

    for dtype in QUANTIZED:
        reference = partial(quantize, dtype=dtype)
        case(
            f"quantize_{dtype}",
            itc.QuantizeOp,
            reference,
            awkward(F32),
            np.float32(0.2),
            random(dtype=dtype, low=1, high=5),
        )
        case(
            f"dequantize_{dtype}",
            itc.DequantizeOp,
            dequantize,
            random(3, 5, dtype=dtype),
            positive(3, 1),
            random(3, 1, dtype=dtype),
        )
    case(
        "quantize_ties",
        lambda x: itc.QuantizeOp(x, constant(0.5), constant(131, U8)),
        lambda x: (x * 2).round() + 131,
        np.arange(-20, 20, dtype=F32) / 4,
    )
    for dtype in (U4, I8):
        tables = positive(3, 3), random(1, 3, dtype=dtype)
        case(
            f"quantize_groups_{dtype}",
            partial(itc.QuantizeOp, group=4, axis=1),
            partial(quantize, dtype=dtype, group=4),
            random(3, 10, low=-9, high=9),
            *tables,
        )
        case(
            f"dequantize_groups_{dtype}",
            partial(itc.DequantizeOp, group=4, axis=1),
            partial(dequantize, group=4),
            random(3, 10, dtype=dtype),
            *tables,
        )

    def dynamic_quantize(x):
        groups = x.unflatten(-1, (-1, 8))
        scales = (groups.abs().amax(-1) / 127).clamp(min=torch.finfo().tiny)
        return (groups / scales[..., None]).round().flatten(-2), scales

    for name, x in {"rows": random(2, 3, 24), "zeros": np.zeros(8, F32)}.items():
        case(
            f"dynamic_quantize_{name}", partial(itc.DynamicQuantizeOp, group=8), dynamic_quantize, x
        )

    def by_pixel(x):
        return tuple(part.movedim(-1, 1) for part in dynamic_quantize(x.movedim(1, -1)))

    case(
        "dynamic_quantize_pixels",
        partial(itc.DynamicQuantizeOp, group=8, axis=1),
        by_pixel,
        random(2, 16, 3, 2),
    )

    def hadamard(x, gain, size, axis):
        groups = (x.movedim(axis, -1) * gain).unflatten(-1, (-1, size))
        signs = torch.tensor(scipy.linalg.hadamard(size), dtype=x.dtype)
        return (groups @ signs).flatten(-2).movedim(-1, axis)

    for size, axis, shape in (8, 2, (2, 3, 24)), (32, 1, (2, 64, 3)):
        case(
            f"hadamard_{size}",
            partial(itc.HadamardOp, group=size, axis=axis),
            partial(hadamard, size=size, axis=axis),
            random(*shape),
            random(shape[axis]),
        )

    def grouped_linear(x, scale, weight, weight_scale, zero):
        left = (x.double().unflatten(-1, (3, 8)) - 5) * scale[..., None]
        right = (weight.double().unflatten(-1, (3, 8)) - zero[..., None]) * weight_scale[..., None]
        return left.flatten(-2) @ right.flatten(-2).T

    small = partial(random, low=0.001, high=0.01)
    for x, weight, scales, zeros in [
        (I8, U4, (2, 2, 3), (7, 3)),
        (U8, I4, (), ()),
        (I8, I8, (2, 1), (7, 1)),
        (U8, U8, (3,), (3,)),
    ]:
        case(
            f"grouped_linear_{x}_{weight}",
            partial(itc.GroupedLinearOp, group=8, zero_point=5),
            grouped_linear,
            random(2, 2, 24, dtype=x),
            small(*scales),
            random(7, 24, dtype=weight),
            small(7, 3),
            random(*zeros, dtype=weight),
        )


def _fused(producer, *steps):
    """Each step makes the next op from the last result."""
    ops = [producer]
    for step in steps:
        ops.append(step(ops[-1].result))
    return itc.FusedOp(ops)


def _fused_cases():
    def diamond(x, y):
        total = itc.AddOp(x, y)
        return _fused(total, itc.SigmoidOp, partial(itc.MulOp, total.result), partial(itc.SubOp, y))

    case("fused_elementwise", diamond, lambda x, y: y - F.silu(x + y), random(3, 19), random(19))
    case(
        "fused_conv",
        lambda x, w, b, skip: _fused(itc.ConvOp(x, w, b), partial(itc.AddOp, skip), itc.ReluOp),
        lambda x, w, b, skip: (F.conv2d(x, w, b) + skip).relu(),
        random(1, 3, 6, 7),
        random(5, 3, 3, 3),
        random(5),
        random(1, 5, 4, 5),
    )
    case(
        "fused_gather",
        lambda x, i: _fused(itc.GatherOp(x, i, 0), itc.TanhOp),
        lambda x, i: x[i].tanh(),
        random(5, 19),
        np.array([4, 0, 4]),
    )
    case(
        "fused_reduce",
        lambda x: _fused(itc.ReduceOp("max", x, [1]), itc.ExpOp),
        lambda x: x.amax(1, True).exp(),
        random(3, 19),
    )
    case(
        "fused_producer_alone", lambda x: _fused(itc.ReshapeOp(x, [6])), torch.flatten, random(2, 3)
    )

    def requantizing(x, weight, scales):
        return _fused(
            itc.ConvOp(x, weight, padding=(1, 1, 1, 1), zero_point=128),
            partial(itc.CastOp, dtype=F32),
            partial(itc.MulOp, scales),
            lambda y: itc.QuantizeOp(y, constant(0.5), constant(130, U8)),
        )

    def requantized(x, weight, scales):
        sums = _torch_conv(x, weight, padding=(1, 1, 1, 1), zero_point=128).float()
        return ((sums * scales * 2).round() + 130).clamp(0, 255)

    case(
        "fused_requantize",
        requantizing,
        requantized,
        random(1, 5, 6, 7, dtype=U8),
        random(9, 5, 3, 3, dtype=I8),
        2.0 ** -np.arange(7, 16, dtype=F32).reshape(9, 1, 1),
    )


def _cache_cases():
    def update(name, rows, position, dtype=F32):
        def reference(cache, new, start):
            return cache.slice_scatter(new, 2, int(start), int(start) + rows)

        cache, new = random(2, 3, 9, 19, dtype=dtype), random(2, 3, rows, 19, dtype=dtype)
        case(f"update_cache_{name}", itc.UpdateCacheOp, reference, cache, new, np.array(position))

    def attention(name, queries, position, length=300, features=20, window=None, softcap=None):
        filled = position + queries

        def reference(query, key, value, _):
            key, value = (x[:, :, :filled].repeat_interleave(2, 1) for x in (key, value))
            scores = query @ key.mT * 0.3
            scores = (scores / softcap).tanh() * softcap if softcap else scores
            seen = (
                torch.ones(queries, filled).tril(position).triu(position + 1 - (window or filled))
            )
            return scores.masked_fill(seen == 0, -INF).softmax(-1) @ value

        def cache(width):
            unfilled = np.arange(length)[:, None] >= filled
            return lambda generator: np.where(unfilled, NAN, random(1, 3, length, width)(generator))

        build = partial(itc.CachedAttentionOp, scale=0.3, window=window, softcap=softcap)
        inputs = random(1, 6, queries, features), cache(features), cache(17), np.array(position)
        case(f"cached_attention_{name}", build, reference, *inputs)

    update("one_row", 1, 8)
    update("integers", 4, 2, I32)
    attention("first_token", 1, 0, features=4)
    attention("last_token", 1, 299)
    attention("token_in_a_window", 1, 100, window=37, softcap=2.0)
    attention("chunk", 35, 110)
    attention("chunk_in_a_window", 5, 290, window=37, softcap=2.0)


def _failing_cases():
    def failing(name, message, build, *inputs):
        def located(*arguments):
            op = build(*arguments)
            op.location = Origin("head.lookup", "model.py", 7).location()
            return op

        FAILING_CASES[name] = (
            OpCase(located, inputs, None),
            rf"head\.lookup \(model\.py:7\).*{message}",
        )

    table, outside = np.ones((3, 2), F32), "out of range for an axis of size 3"
    for name, index in {"past_the_end": 3, "negative": -1, "huge": 2**40}.items():
        indices = np.array([0, index])
        failing(f"gather_{name}", outside, partial(itc.GatherOp, axis=0), table, indices)
        failing(f"scatter_{name}", outside, itc.ScatterOp, table, indices, table[:2])
    failing("check_index", outside, partial(itc.CheckIndexOp, bound=3, wrap=True), np.array([-4]))
    cache, attend = np.ones((1, 1, 4, 2), F32), partial(itc.CachedAttentionOp, scale=1)
    failing("update_cache", outside, itc.UpdateCacheOp, cache, cache[:, :, :2], np.array(3))
    failing("cached_attention", outside, attend, cache[:, :, :2], cache, cache, np.array(-1))
    for op in (itc.DivOp, itc.RemOp):
        failing(
            op.name.removeprefix("itc."), "division by zero", op, np.array([1, 2]), np.array([1, 0])
        )


_unary_cases()
_binary_cases()
_cast_cases()
_movement_cases()
_conv_cases()
_product_cases()
_attention_cases()
_cache_cases()
paged_cases()
packed_cases()
recurrent_cases()
_normalization_cases()
_pooling_cases()
_reduction_cases()
_sort_cases()
_indexing_cases()
_quantization_cases()
_fused_cases()
_failing_cases()
