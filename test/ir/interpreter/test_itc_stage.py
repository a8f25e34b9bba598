import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from support.op_case import build_module, constant
from support.op_cases import FAILING_CASES, OP_CASES

from itc_mlir import interpret
from itc_mlir.dialects import itc
from itc_mlir.dialects.dims import ExtentOp
from itc_mlir.dialects.types import BF16, F32
from itc_mlir.ir.interpreter import evaluate
from itc_mlir.ir.interpreter.itc import contraction
from itc_mlir.support.errors import ExecutionError, InputError

X = np.arange(6, dtype=F32).reshape(2, 3) - 2


@pytest.mark.parametrize("name", OP_CASES)
def test_op_agrees_with_pytorch(name):
    case = OP_CASES[name]
    frozen = [np.broadcast_to(x, x.shape) for x in case.inputs]
    case.check(interpret(case.module(), *frozen))


def test_the_cases_cover_every_op():
    covered = {type(op) for case in OP_CASES.values() for op in case.module().walk()}
    assert set(itc.ITC.operations) - covered == {ExtentOp, itc.BindSizeOp}  # They give no tensor.


@pytest.mark.parametrize("name", FAILING_CASES)
def test_a_failed_check_names_its_origin(name):
    case, message = FAILING_CASES[name]
    with pytest.raises(ExecutionError, match=message):
        interpret(case.module(), *case.inputs)


@pytest.mark.parametrize("name", ["conv_strided", "conv_grouped_uint8", "conv_1d", "conv_3d"])
def test_convolution_in_bands(name, monkeypatch):
    monkeypatch.setattr(contraction, "_MOST_PATCH_ELEMENTS", 100)
    OP_CASES[name].check(interpret(OP_CASES[name].module(), *OP_CASES[name].inputs))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((), "takes 1 inputs, but got 0"),
        ((X.T,), r"input 0 must be float32 of shape \[2, 3\], not float32 of shape \[3, 2\]"),
        ((X.astype(np.float64),), "not float64"),
        ((None,), "not object"),
        (([[1], [2, 3]],), "input 0 is not a dense tensor"),
        ((torch.from_numpy(X).to_sparse(),), "input 0 is not a dense tensor"),
    ],
)
def test_wrong_inputs_are_refused(inputs, message):
    with pytest.raises(InputError, match=message):
        interpret(build_module(itc.NegOp, X), *inputs)


def test_a_pytorch_model_in_place_of_a_module_is_refused():
    with pytest.raises(InputError, match="import_torch gives, not ReLU"):
        interpret(torch.nn.ReLU(), X)


def test_takes_strided_bfloat16_tensors_that_need_gradients():
    module = build_module(lambda x: itc.CastOp(x, F32), X.T.astype(BF16))
    (result,) = interpret(module, torch.from_numpy(X).bfloat16().requires_grad_().T)
    np.testing.assert_array_equal(result, X.T)


def test_results_share_no_memory_with_inputs_or_weights():
    (viewed,) = interpret(build_module(lambda x: itc.ReshapeOp(x, [6]), X), X)
    (weight,) = interpret(build_module(lambda: itc.ParameterOp("w", X)))
    assert not np.shares_memory(viewed, X) and not np.shares_memory(weight, X)
    assert weight.flags.writeable


def test_a_value_is_freed_after_its_last_use():
    seen, alive = [], []

    def observe(value, array):
        alive.append(sum(earlier() is not None for earlier in seen[1:]))
        seen.append(weakref.ref(array))

    def chain(x):
        for _ in range(9):
            x = itc.NegOp(x).result
        return x.op

    interpret(build_module(chain, X), X, observe=observe)
    assert len(alive) == 10 and max(alive) == 1


def fused_module():
    def build(x):
        scaled = itc.MulOp(x, constant(2))
        return itc.FusedOp([scaled, itc.ReluOp(scaled.result)])

    return build_module(build, X)


def test_an_observer_sees_every_value_and_may_replace_it():
    owners = []

    def observe(value, array):
        owners.append(getattr(value.owner, "name", "argument"))
        return -array if isinstance(value.owner, itc.MulOp) else None

    (result,) = interpret(fused_module(), X, observe=observe)
    assert owners == ["argument", "itc.constant", "itc.mul", "itc.relu", "itc.fused"]
    np.testing.assert_array_equal(result, np.maximum(-2 * X, 0))


def test_evaluate_takes_what_a_fused_op_reads():
    (fused,) = (op for op in fused_module().walk() if isinstance(op, itc.FusedOp))
    (result,) = evaluate(fused, [X, np.array(3, F32)])
    np.testing.assert_array_equal(result, np.maximum(3 * X, 0))


def test_importing_loads_neither_torch_nor_scipy():
    code = "import sys, itc_mlir.ir.interpreter; assert not {'torch', 'scipy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
