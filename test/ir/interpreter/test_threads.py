import numpy as np
import pytest
from support.op_case import build_module
from threadpoolctl import ThreadpoolController

import itc_mlir as itc
from itc_mlir.dialects.itc import LinearOp, ParameterOp
from itc_mlir.ir.interpreter.threads import one_blas_thread

ROWS = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture
def blas_threads():
    """Gives the fewest threads that a BLAS has. NumPy's starts with two."""
    with one_blas_thread():  # The limit covers the libraries that are loaded by its first use.
        blas = ThreadpoolController().select(user_api="blas")
    if not blas.info():
        pytest.skip("this NumPy has no BLAS whose threads can be set")
    with blas.limit(limits=2):
        yield lambda: min(library["num_threads"] for library in blas.info())


def linear():
    return build_module(lambda x: LinearOp(x, ParameterOp("w", ROWS).result), ROWS)


def test_the_limit_lasts_until_the_last_holder_leaves(blas_threads):
    first, second = one_blas_thread(), one_blas_thread()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert blas_threads() == 1
    second.__exit__(None, None, None)
    assert blas_threads() == 2


def test_the_interpreter_gives_blas_one_thread(blas_threads):
    seen = set()
    itc.interpret(linear(), ROWS, observe=lambda *_: seen.add(blas_threads()))
    assert seen == {1} and blas_threads() == 2


def test_calibrating_and_rounding_give_blas_one_thread(blas_threads, monkeypatch):
    seen, cholesky = [], np.linalg.cholesky

    def samples():
        seen.append(blas_threads())
        yield ROWS

    monkeypatch.setattr(np.linalg, "cholesky", lambda a: seen.append(blas_threads()) or cholesky(a))
    itc.quantize(linear(), "w8a8", samples())
    assert seen == [1, 1] and blas_threads() == 2
