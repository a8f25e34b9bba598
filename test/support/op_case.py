"""What an entry of `op_cases` is, and the pieces that entries are made from."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, OpResult, Region

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.elementwise import REALS
from itc_mlir.dialects.types import (
    BF16,
    BOOL,
    F32,
    F64,
    FLOATS,
    I4,
    I64,
    U4,
    U16,
    U32,
    U64,
    integer_range,
    tensor_type,
)
from itc_mlir.ir.interpreter import values_read
from itc_mlir.support.arrays import as_array

NAN, INF = float("nan"), float("inf")


def build_module(build, *inputs):
    """A module whose `@main` returns the results of the op that `build(*arguments)` gives.

    The ops that it reads from are collected too.
    """
    block = Block(arg_types=[tensor_type(x.shape, x.dtype) for x in inputs])

    def place(op):
        for value in values_read(op):
            if isinstance(value, OpResult) and value.op.parent is None:
                place(value.op)
        block.add_op(op)

    last = build(*block.args)
    place(func.ReturnOp(*last.results))
    types = [argument.type for argument in block.args], last.result_types
    module = ModuleOp([func.FuncOp("main", types, Region(block))])
    module.verify()
    return module


@dataclass(frozen=True)
class OpCase:
    build: Callable
    inputs: tuple
    reference: Callable
    """The same in PyTorch. Types that it lacks arrive as `int64`, and may be returned wider.

    A `uint64` keeps its bits, so its upper half arrives negative.
    """

    def module(self):
        return build_module(self.build, *self.inputs)

    def expected(self):
        results = self.reference(*map(_tensor, self.inputs))
        return tuple(map(as_array, results if isinstance(results, tuple) else (results,)))

    def check(self, results):
        """Assert that a stage's results have the module's types and PyTorch's values."""
        types = self.module().body.block.first_op.function_type.outputs
        for result, expected, type_ in zip(results, self.expected(), types, strict=True):
            assert tensor_type(result.shape, result.dtype) == type_
            assert result.shape == expected.shape
            if result.dtype in REALS:
                tolerance = 2e-5 if result.dtype == F32 else 1e-12
                np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)
            else:
                wide = F64 if result.dtype in FLOATS else I64
                expected = expected.astype(result.dtype)
                np.testing.assert_array_equal(result.astype(wide), expected.astype(wide))


OP_CASES: dict[str, OpCase] = {}
FAILING_CASES: dict[str, tuple[OpCase, str]] = {}
"""Cases that must raise `ExecutionError`, and a part of the message."""


def _tensor(array):
    if array.dtype == BF16:
        return torch.from_numpy(array.astype(F32)).bfloat16()
    is_lacking = array.dtype in (I4, U4, U16, U32, U64)
    return torch.from_numpy(array.astype(I64) if is_lacking else array.copy())


def unsigned(function):
    """A reference in NumPy for `uint64`, for the ops that a sign would change."""
    return lambda *tensors: torch.from_numpy(function(*(x.numpy().view(U64) for x in tensors)))


def case(name, build, reference, *inputs):
    """Register a case. An input is an array, or a function of a generator seeded by the name."""
    assert name not in OP_CASES
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    arrays = tuple(np.asarray(x(generator) if callable(x) else x) for x in inputs)
    OP_CASES[name] = OpCase(build, arrays, reference)


def random(*shape, dtype=F32, low=None, high=None):
    """Normal floats, or integers over the dtype's whole range, unless bounds are given."""

    def draw(generator):
        if dtype == BOOL:
            return generator.random(shape) < 0.5
        if dtype in FLOATS and low is None:
            return np.asarray(generator.standard_normal(shape)).astype(dtype)
        if dtype in FLOATS:
            return np.asarray(generator.uniform(low, high, shape)).astype(dtype)
        bounds = integer_range(dtype) if low is None else (low, high)
        wide = U64 if dtype == U64 else I64
        return np.asarray(generator.integers(*bounds, shape, wide, endpoint=True)).astype(dtype)

    return draw


def positive(*shape, dtype=F32):
    return random(*shape, dtype=dtype, low=0.5, high=2)


def constant(values, dtype=F32):
    return itc.constant_op(np.asarray(values).astype(dtype), "table").result


def awkward(dtype):
    """37 values with the dtype's extremes, ties and zeros among them."""

    def draw(generator):
        values = random(37, dtype=dtype)(generator)
        if dtype in FLOATS:
            values[:13] = [NAN, INF, -INF, 0, -0.0, 0.5, 1.5, -2.5, 1, -1, 30, -30, 1e-6]
        elif dtype != BOOL:
            values[:4] = [*integer_range(dtype), 0, np.array(-1).astype(dtype)]
        return generator.permutation(values)

    return draw


def column(values):
    return lambda generator: values(generator)[:, None]
