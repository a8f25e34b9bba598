"""Each function that a lit test rewrites gives the same numbers afterward."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.graphs import assert_same_numbers, random_inputs
from xdsl.dialects.builtin import ModuleOp, StringAttr

from itc_mlir.compiler.pipeline import PASSES
from itc_mlir.ir.storage import load

FILES = sorted((Path(__file__).parents[1] / "filecheck" / "transforms").glob("*.mlir"))


def pass_of(path):
    return re.search(r"RUN: itc-opt %s --([\w-]+)", path.read_text())[1]


def with_specials(array, generator):
    if array.dtype.kind != "f" or not array.size:
        return array
    spoiled = array.copy()
    spoiled.flat[generator.integers(array.size)] = generator.choice([np.nan, np.inf, -np.inf, -0.0])
    return spoiled


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_numbers_stay_the_same(path):
    generator = np.random.default_rng(0)
    functions = [*load(path).ops]
    for function in (one for one in functions if not one.sym_visibility):
        main = function.clone()
        main.sym_name = StringAttr("main")
        callees = [other.clone() for other in functions if other.sym_visibility]
        module = ModuleOp([main, *callees])
        plain = random_inputs(module, generator)
        awkward = [[with_specials(x, generator) for x in plain] for _ in range(8)]
        try:
            assert_same_numbers(module, pass_of(path), plain, *awkward)
        except AssertionError as error:
            error.add_note(f"in @{function.sym_name.data}")
            raise


def test_every_transform_has_a_lit_test():
    transforms = {
        name for name, home in PASSES.items() if re.match(r"transforms\.(?!quant|npu)", home)
    }
    assert transforms <= set(map(pass_of, FILES))
