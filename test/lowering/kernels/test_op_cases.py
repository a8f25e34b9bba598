"""Every op in native code: through its tuned kernel, and through linalg and the vectorizer."""

import pytest
from support.op_cases import FAILING_CASES, OP_CASES

import itc_mlir as itc
from itc_mlir.compiler.backend.native import compile_native
from itc_mlir.support.errors import ExecutionError

ROUTES = {"host": ("", None), "avx2": ("", "avx2"), "linalg": ("convert-itc-to-linalg", None)}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", OP_CASES)
@pytest.mark.sampled(6)
def test_agrees_with_pytorch(name, route):
    case, (passes, target) = OP_CASES[name], ROUTES[route]
    module = case.module()
    itc.run_pipeline(module, passes)
    case.check(compile_native(module, target=target, threads=2)(*case.inputs))


@pytest.mark.parametrize("name", FAILING_CASES)
def test_failed_check_raises(name):
    case, message = FAILING_CASES[name]
    with pytest.raises(ExecutionError, match=message):
        compile_native(case.module())(*case.inputs)
