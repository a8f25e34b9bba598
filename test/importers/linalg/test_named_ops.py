"""Each named op means what mlir-opt says that it means, as it is and once raised."""

import re

import numpy as np
import pytest
from support.external_tools import mlir_opt, needs_mlir_opt
from support.graphs import op_counts, random_inputs

import itc_mlir as itc
from itc_mlir.dialects.structured import NAMES, named_class
from itc_mlir.ir.storage import parse

EXTENTS = dict(
    zip("nbgcfmkijldhwDHW", (2, 3, 2, 3, 4, 2, 5, 2, 3, 2, 2, 3, 4, 2, 3, 2), strict=True)
)
STEPS = {"strides": {"d": 1, "h": 2, "w": 3}, "dilations": {"d": 2, "h": 1, "w": 2}}
ON_INTEGERS = re.compile("^quantized|_q$|pooling.*_unsigned")
NOT_IN_MLIR_22 = re.compile("transpose_[ab]")


def tensor(extents, element):
    return f"tensor<{''.join(f'{n}x' for n in extents)}{element}>"


def function_with(name):
    kind, settings = named_class(name), ""
    loops = "mk,nk,mn" if name == "contract" else kind.LOOPS
    binary = name in ("add", "sub", "mul", "div", "max", "min", "powf", "div_unsigned")
    rows = (loops or ("mk,mk,mk" if binary else "mk,mk")).split(",")
    shapes = [[EXTENTS[letter] for letter in row] for row in rows]
    space = [letter for letter in rows[0] if letter.upper() in rows[1]]
    if "_" in name.removeprefix("conv_") and space:
        steps = (
            f"{key} = dense<{[by[x] for x in space]}> : vector<{len(space)}xi64>"
            for key, by in STEPS.items()
        )
        settings = f"{{{', '.join(steps)}}}"
    for letter in space:
        stride, dilation = (by[letter] if settings else 1 for by in STEPS.values())
        reach = (EXTENTS[letter] - 1) * stride + (EXTENTS[letter.upper()] - 1) * dilation + 1
        shapes[0][rows[0].index(letter)] = reach
    if name == "contract":
        maps = (f"affine_map<(m, n, k) -> ({', '.join(row)})>" for row in rows)
        settings = f"indexing_maps = [{', '.join(maps)}]"
    if name == "elementwise":
        settings = "kind = #linalg.elementwise_kind<square>"
    elements = ("i8", "i32") if ON_INTEGERS.search(name) else ("f32", "f32")
    inputs, output = (
        [tensor(shape, elements[0]) for shape in shapes[:-1]],
        tensor(shapes[-1], elements[1]),
    )
    inputs += ["i32", "i32"] if re.search("^quantized|_q$", name) else []
    names = [f"%x{n}" for n in range(len(inputs))]
    arguments = ", ".join(f"{x}: {type_}" for x, type_ in zip(names, inputs, strict=True))
    return f"""func.func @main({arguments}, %out: {output}) -> {output} {{
      %y = linalg.{name} {settings} ins({", ".join(names)} : {", ".join(inputs)})
        outs(%out : {output}) -> {output}
      return %y : {output}
    }}"""


@needs_mlir_opt
@pytest.mark.parametrize(
    "name",
    [n for n in NAMES if n not in ("select", "div_unsigned") and not NOT_IN_MLIR_22.search(n)],
)
@pytest.mark.sampled(4)
def test_a_named_op_agrees_with_its_generalization(name, tmp_path):
    module = parse(function_with(name))
    inputs = random_inputs(module, np.random.default_rng(0))
    itc.save(module, path := tmp_path / "named.mlir")
    generic = itc.load(mlir_opt(path, "--linalg-generalize-named-ops"))
    assert op_counts(generic)["linalg.generic"] == 1
    expected = itc.interpret(generic, *inputs)
    for one in (module, generic, itc.load(mlir_opt(path, "--mlir-print-op-generic"))):
        np.testing.assert_allclose(itc.interpret(one, *inputs), expected, 1e-5, 1e-5)
        itc.run_pipeline(one, "raise-linalg")
        np.testing.assert_allclose(itc.interpret(one, *inputs), expected, 1e-5, 1e-5)
        left = [op for op in op_counts(one) if op.startswith("linalg.")]
        assert name == "round" or ON_INTEGERS.search(name) or not left


@pytest.mark.parametrize("name", ["batch_matmul_transpose_a", "conv_2d_nhwgc_gfhwc", "round"])
def test_a_named_op_compiles(name):
    module = parse(function_with(name))
    inputs = random_inputs(module, np.random.default_rng(0))
    (expected,) = itc.interpret(module, *inputs)
    np.testing.assert_allclose(itc.compile(module)(*inputs), expected, 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("matmul", "5x2", "6x2", "to be 5, but found 6"),
        ("conv_1d_ncw_fcw", "dense<[3]>", "dense<[0]>", "positive steps"),
        ("conv_1d_ncw_fcw", "dense<[3]>", "dense<[9]>", "greater than or equal"),
        ("exp", "f32", "i32", "takes floats"),
    ],
)
def test_a_malformed_op_is_refused(name, old, new, message):
    with pytest.raises(itc.FormatError, match=message):
        parse(function_with(name).replace(old, new))
