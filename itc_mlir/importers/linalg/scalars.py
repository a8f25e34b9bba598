"""Each arith and math op as an `itc` op on whole tensors. Signless integers are signed in `itc`."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects import arith, math, tensor
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BOOL, I8, I64, dtype_of, shape_of
from itc_mlir.dialects.upstream import RemfOp
from itc_mlir.importers.graph.values import GraphBuilder, Value
from itc_mlir.importers.linalg.legalizing.expansion import number_in
from itc_mlir.lowering.scalar.functions import MATH_OPS
from itc_mlir.support.sizes import Dim
from itc_mlir.transforms.driver import Declined

_DEEPEST_SCALAR = 32
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


def _signed(x: Value) -> Value:
    return -x.cast(I8) if x.dtype == BOOL else x


def _unsigned(x: Value) -> Value:
    return x if x.dtype == BOOL else x.cast(np.dtype(f"u{x.dtype.itemsize}"))


def _same(x: Value) -> Value:
    return x


def _ignoring_nan(pick: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    return y.where(x.is_nan(), x.where(y.is_nan(), pick(x, y)))


def _applying(kind: type[Operation]) -> Callable[..., Value]:
    return lambda x, *others: x.apply(kind, *others)


_PLAIN: dict[type[Operation], Callable[..., Any]] = {
    **{scalar: _applying(kind) for kind, scalar in MATH_OPS.items()},
    arith.AddfOp: operator.add,
    arith.AndIOp: operator.and_,
    arith.DivfOp: operator.truediv,
    arith.ExtFOp: _same,
    arith.FPToSIOp: _same,
    arith.IndexCastOp: _signed,
    arith.MaximumfOp: Value.maximum,
    arith.MaxnumfOp: partial(_ignoring_nan, Value.maximum),
    arith.MinimumfOp: Value.minimum,
    arith.MinnumfOp: partial(_ignoring_nan, Value.minimum),
    arith.MulfOp: operator.mul,
    arith.NegfOp: operator.neg,
    arith.OrIOp: operator.or_,
    arith.SelectOp: lambda condition, x, y: x.where(condition, y),
    arith.SubfOp: operator.sub,
    arith.TruncFOp: _same,
    arith.XOrIOp: operator.xor,
    math.AbsFOp: operator.abs,
    math.RsqrtOp: _applying(itc.RsqrtOp),
    RemfOp: Value.fmod,
}
_INTEGER: dict[type[Operation], tuple[Callable[[Value], Value], Callable[..., Value]]] = {
    arith.AddiOp: (_signed, operator.add),
    arith.DivSIOp: (_signed, operator.truediv),
    arith.DivUIOp: (_unsigned, operator.truediv),
    arith.ExtSIOp: (_signed, _same),
    arith.ExtUIOp: (_unsigned, _same),
    arith.MaxSIOp: (_signed, Value.maximum),
    arith.MaxUIOp: (_unsigned, Value.maximum),
    arith.MinSIOp: (_signed, Value.minimum),
    arith.MinUIOp: (_unsigned, Value.minimum),
    arith.MuliOp: (_signed, operator.mul),
    arith.RemSIOp: (_signed, Value.fmod),
    arith.RemUIOp: (_unsigned, Value.fmod),
    arith.SIToFPOp: (_signed, _same),
    arith.SubiOp: (_signed, operator.sub),
    arith.TruncIOp: (_signed, _same),
    arith.UIToFPOp: (_unsigned, _same),
}
"""How each op reads its signless operands, and what it does with them."""


def on_tensors(op: Operation, operands: list[Value]) -> Value:
    if isinstance(op, arith.CmpfOp):
        return _compare_floats(arith.CMPF_COMPARISON_OPERATIONS[op.predicate.value.data], *operands)
    if isinstance(op, arith.CmpiOp):
        name = arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data]
        x, y = map({"s": _signed, "u": _unsigned}.get(name[0], _same), operands)
        return x.compare(name[-2:], y)
    if type(op) in _PLAIN:
        result = _PLAIN[type(op)](*operands)
    elif type(op) in _INTEGER:
        read, function = _INTEGER[type(op)]
        result = function(*map(read, operands))
    else:
        raise Declined(f"itc has no op for {op.name}")
    dtype = dtype_of(op.results[0])
    # Narrowing to `i1` keeps the lowest bit, where a cast would ask for any bit.
    return (result & 1 if dtype == BOOL != result.dtype else result).cast(dtype)


def tensor_of(builder: GraphBuilder, value: SSAValue, depth: int = _DEEPEST_SCALAR) -> Value:
    """A value from outside any body. A scalar becomes a tensor without axes."""
    op = value.owner
    if isinstance(op, tensor.EmptyOp):
        return builder.constant(0, dtype_of(value)).broadcast(shape_of(value))
    if isinstance(value.type, TensorType):
        return Value(builder, value)
    if (number := number_in(value)) is not None:
        return builder.constant(number)
    if isinstance(op, itc.ExtentOp):
        return builder.value(op.dim, I64)
    if isinstance(op, tensor.ExtractOp):
        element = tensor_of(builder, op.tensor)
        for axis, index in enumerate(op.indices):
            element = element.narrow(axis, size_in(index), 1)
        return element.reshape(())
    if not isinstance(op, Operation) or not depth:
        raise Declined("it reads a scalar that is known only at run time")
    return on_tensors(op, [tensor_of(builder, operand, depth // 2) for operand in op.operands])


def size_in(value: SSAValue) -> Dim:
    if isinstance(value.owner, itc.ExtentOp):
        return value.owner.dim
    if (number := number_in(value)) is None:
        raise Declined("an index or size is computed at run time")
    return int(number)


def _compare_floats(name: str, x: Value, y: Value) -> Value:
    if name in ("true", "false"):
        return x.builder.constant(name == "true").broadcast(x.eq(y).shape)
    if name in ("ord", "uno"):
        holds = x.eq(x) & y.eq(y)
    elif name in ("one", "ueq"):
        holds = (x < y) | (x > y)
    elif name[0] == "o" or name == "une":
        return x.compare(name[1:], y)
    else:
        holds = x.compare(_OPPOSITES[name[1:]], y)
    return ~holds if name[0] == "u" else holds
