"""Questions that rules ask about values, and short ways to build new ones."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import TypeVar

import numpy as np
from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects.itc import (
    BroadcastOp,
    ItcOp,
    ParameterOp,
    ReshapeOp,
    constant_op,
    constant_value,
)
from itc_mlir.dialects.types import Array, Shape, shape_of

OpT = TypeVar("OpT", bound=Operation)


def made_by(value: SSAValue | None, kind: type[OpT]) -> OpT | None:
    return value.owner if value is not None and isinstance(value.owner, kind) else None


def readers(value: SSAValue) -> Iterator[Operation]:
    return (use.operation for use in value.uses)


def source_name(value: SSAValue) -> str:
    return value.owner.name if isinstance(value.owner, Operation) else "an argument"


def either_order(op: Operation) -> list[tuple[SSAValue, SSAValue]]:
    lhs, rhs = op.operands
    return [(lhs, rhs), (rhs, lhs)]


def size_of(value: SSAValue) -> int:
    return prod(shape_of(value))


def with_rank(shape: Shape, rank: int) -> Shape:
    """The shape as broadcasting sees it."""
    return (1,) * (rank - len(shape)) + shape


def uniform_value(value: SSAValue | None) -> float | None:
    """The number that fills a constant, or None if there is no such number."""
    array = constant_value(value)
    if array is None or not array.size:
        return None
    first = array.flat[0]
    return first.item() if first == array.flat[-1] and (array == first).all() else None


def without_repeats(array: Array) -> Array:
    """The smallest array of the same rank that broadcasts to `array`, bit for bit."""
    for axis in range(array.ndim):
        bits = np.moveaxis(array.view(f"u{array.itemsize}"), axis, 0)
        if len(bits) > 1 and (bits[0] == bits[-1]).all() and (bits == bits[0]).all():
            array = array.take([0], axis)
    return array


def parameter_name(value: SSAValue | None) -> str | None:
    parameter = made_by(value, ParameterOp)
    return parameter.weight.data.name if parameter else None


def derived(array: Array, source: SSAValue | None, how: str) -> SSAValue:
    """A constant computed from `source`. It takes over the name if it takes over the role."""
    name = parameter_name(source)
    if source is None or name is None:
        name = "constant"
    elif not source.has_one_use() or shape_of(source) != array.shape:
        name = f"{name.partition(':')[0]}:{how}"
    return constant_op(np.asarray(array, order="C"), name).result


def reshaped(value: SSAValue, shape: Sequence[int]) -> SSAValue:
    return value if shape_of(value) == tuple(shape) else ReshapeOp(value, shape).result


def broadcast(value: SSAValue, shape: Sequence[int]) -> SSAValue:
    return value if shape_of(value) == tuple(shape) else BroadcastOp(value, shape).result


def with_operands(op: ItcOp, operands: Sequence[SSAValue]) -> SSAValue:
    """The result of a copy of `op` that reads `operands`, which may have other shapes."""
    copy = op.create(
        operands=operands, result_types=op.result_types, properties=dict(op.properties)
    )
    type_ = copy.shape_rule()
    assert not isinstance(type_, tuple)
    copy.results[0]._type = type_
    return copy.results[0]
