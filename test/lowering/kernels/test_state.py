"""Caches that are updated in place, and kernels that several layers share."""

import numpy as np
import pytest
from support.op_case import build_module, constant
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntegerAttr, i64

from itc_mlir import UnsupportedError, interpret, run_pipeline
from itc_mlir.compiler.backend.native import compile_native
from itc_mlir.dialects import itc
from itc_mlir.dialects.module import UPDATES, main_function

ROWS, POSITION = np.ones((1, 1, 2, 3), np.float32), np.array(1)


def empty_cache():
    return np.zeros((1, 1, 4, 3), np.float32)


def updating(build):
    module = build_module(build, empty_cache(), ROWS, POSITION)
    main_function(module).res_attrs = ArrayAttr([DictionaryAttr({UPDATES: IntegerAttr(0, i64)})])
    return module


def test_a_marked_result_is_written_over_its_argument_with_no_copy():
    executable, cache = compile_native(updating(itc.UpdateCacheOp), in_place=True), empty_cache()
    assert executable(cache, ROWS, POSITION) == ()
    assert cache[0, 0, :, 0].tolist() == [0, 1, 1, 0]
    assert len(executable.program.steps) == 1


def test_arguments_keep_their_values_unless_in_place_is_asked_for():
    cache = empty_cache()
    (result,) = compile_native(updating(itc.UpdateCacheOp))(cache, ROWS, POSITION)
    assert result[0, 0, :, 0].tolist() == [0, 1, 1, 0]
    assert not cache.any()


def test_an_update_whose_old_value_is_still_needed_is_refused():
    module = updating(lambda cache, *rest: itc.AddOp(itc.UpdateCacheOp(cache, *rest).result, cache))
    with pytest.raises(UnsupportedError, match="result 0"):
        compile_native(module, in_place=True)


def test_layers_share_a_kernel_only_if_it_computes_the_same():
    gains = np.arange(40).reshape(2, 20)
    layers = [(1e-3, gains[0]), (1e-3, gains[1]), (5.0, gains[0]), (1e-3, 2), (1e-3, 3)]

    def build(x):
        for epsilon, gain in layers:
            x = itc.MulOp(itc.RmsNormOp(x, epsilon).result, constant(gain)).result
        return x.op

    x = np.random.default_rng(0).standard_normal((3, 20), np.float32)
    module = build_module(build, x)
    expected = interpret(module, x)
    run_pipeline(module, "fuse-epilogues")
    executable = compile_native(module)
    np.testing.assert_allclose(executable(x), expected, rtol=1e-5)
    names = [step.kernel for step in executable.program.steps]
    assert [names.index(name) for name in names] == [0, 0, 2, 3, 4]
