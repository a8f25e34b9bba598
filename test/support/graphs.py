"""Ways to build small modules and to look at what a pass did to them."""

from collections import Counter

import numpy as np
from support.op_case import build_module

from itc_mlir import interpret
from itc_mlir.compiler.pipeline import run_pipeline
from itc_mlir.dialects import itc
from itc_mlir.dialects.module import input_types
from itc_mlir.dialects.origin import Origin
from itc_mlir.dialects.types import F32, FLOATS, dtype_of, shape_of
from itc_mlir.support.sizes import is_fixed


def op_counts(module):
    return Counter(op.name.removeprefix("itc.") for op in module.walk())


def weights(module):
    return {
        op.weight.data.name: op.array for op in module.walk() if isinstance(op, itc.ParameterOp)
    }


def random_inputs(module, generator):
    """An axis that varies gets the size 4."""
    types = input_types(module)
    shapes = [[n if is_fixed(n) and n >= 0 else 4 for n in shape_of(type_)] for type_ in types]
    return [
        generator.standard_normal(shape).astype(dtype)
        if dtype in FLOATS
        else generator.integers(0, 2, shape).astype(dtype)
        for shape, dtype in zip(shapes, map(dtype_of, types), strict=True)
    ]


def assert_same_numbers(module, passes, *input_sets):
    """Run the passes on `module`, and compare its results before and after."""
    before = [interpret(module, *inputs) for inputs in input_sets]
    run_pipeline(module, passes)
    for inputs, expected in zip(input_sets, before, strict=True):
        for got, wanted in zip(interpret(module, *inputs), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)


def parameter(name, *shape, seed=0):
    return itc.ParameterOp(name, np.random.default_rng(seed).uniform(0.5, 1, shape).astype(F32))


def at(path, op):
    op.location = Origin(path, "model.py", 3).location()
    return op


def conv_bn_relu(seed=0):
    def build(x):
        conv = at("conv", itc.ConvOp(x, parameter("conv.weight", 12, 3, 3, 3, seed=seed).result))
        roles = ("mean", "variance", "weight", "bias")
        statistics = [parameter(f"bn.{role}", 12, seed=n).result for n, role in enumerate(roles)]
        norm = at("bn", itc.BatchNormOp(conv.result, *statistics, 1e-5))
        return at("relu", itc.ReluOp(norm.result))

    return build_module(build, IMAGE)


IMAGE = np.random.default_rng(0).standard_normal((1, 3, 5, 5)).astype(F32)
