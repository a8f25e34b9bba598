"""The base class of `itc` ops, whose shape rule both infers and verifies their result types."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest

import numpy as np
from xdsl.dialects.builtin import (
    DenseArrayBase,
    FloatAttr,
    IntegerAttr,
    TensorType,
    UnitAttr,
    f32,
    f64,
    i64,
)
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import IRDLOperation, traits_def
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from itc_mlir.dialects.itc.layout import LAYOUT, layout_of
from itc_mlir.dialects.types import DType, Shape, dtype_of, shape_of
from itc_mlir.support.limits import MOST_AXES
from itc_mlir.support.sizes import Dim, Expr, NeedsFixedSize, highest, is_fixed, symbols_in

Property = Attribute | bool | int | float | Iterable[int] | None
TYPES = "attr-dict `:` functional-type(operands, results)"
"""The end of most ops' syntax."""

_NOT_YET_INFERRED = TensorType(f32, [])


class ItcOp(IRDLOperation, ABC):
    """An op on tensors whose shapes follow from those of the inputs, with value semantics."""

    traits = traits_def(Pure())

    def _build(
        self,
        operands: Sequence[SSAValue | Sequence[SSAValue] | None],
        declared: TensorType | None = None,
        /,
        **properties: Property,
    ) -> None:
        """Initialize the op. `declared` is the result type, where the operands do not decide it."""
        IRDLOperation.__init__(
            self,
            operands=operands,
            result_types=[declared or _NOT_YET_INFERRED] * len(self.get_irdl_definition().results),
            properties={name: _attribute(value) for name, value in properties.items()},
        )
        try:
            inferred = self._result_types()
        except VerifyException:
            self.drop_all_references()
            raise
        for result, type_ in zip(self.results, inferred, strict=True):
            result._type = type_

    @abstractmethod
    def shape_rule(self) -> TensorType | tuple[TensorType, ...]:
        """Check the operands and properties, and give the result types that follow from them."""

    def conditions(self) -> Iterable[Dim]:
        """Expressions of dynamic sizes that must not be negative. Each call checks them."""
        return ()

    def verify_(self) -> None:
        for value in (*self.operands, *self.results):
            # Printing a type is slow, so the message is not built in advance.
            if any(is_fixed(extent) and extent < 0 for extent in shape_of(value)):
                raise VerifyException(f"{value.type} has no static shape, and no #itc.dims")
            require(len(shape_of(value)) <= MOST_AXES, f"a tensor has over {MOST_AXES} axes")
        if LAYOUT in self.attributes:
            for result in self.results:
                layout_of(result)
        for result, expected in zip(self.results, self._result_types(), strict=True):
            if result.type != expected:
                raise VerifyException(f"the result must be {expected}, not {result.type}")

    def _result_types(self) -> tuple[TensorType, ...]:
        types = self.shape_rule()
        return types if isinstance(types, tuple) else (types,)


def require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyException(message)


def possibly(*margins: Dim) -> bool:
    """False if any margin is negative for all values of the dynamic sizes."""
    return all(highest(margin) >= 0 for margin in margins)


def require_dtype(value: SSAValue, allowed: Collection[DType], role: str = "input") -> DType:
    dtype = dtype_of(value)
    if dtype not in allowed:
        raise VerifyException(f"the {role} must be {' or '.join(map(str, allowed))}, not {dtype}")
    return dtype


def require_shape(value: SSAValue | None, shape: Shape, role: str) -> None:
    if value is not None and shape_of(value) != shape:
        raise VerifyException(f"the {role} must have shape {[*shape]}, not {[*shape_of(value)]}")


def require_axis(value: SSAValue, axis: int) -> int:
    rank = len(shape_of(value))
    require(0 <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis


def common_dtype(*values: SSAValue | None) -> DType:
    dtypes = list(dict.fromkeys(dtype_of(value) for value in values if value is not None))
    if len(dtypes) != 1:
        raise VerifyException(f"element types differ: {', '.join(map(str, dtypes))}")
    return dtypes[0]


def broadcast_shape(*shapes: Shape) -> Shape:
    """Broadcast as NumPy does, except that a dynamic axis never broadcasts, even at size 1."""
    extents = [{*column} - {1} for column in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(distinct) > 1 for distinct in extents):
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise VerifyException(f"shapes {listed} do not broadcast")
    return tuple(distinct.pop() if distinct else 1 for distinct in reversed(extents))


def require_broadcast(value: SSAValue | None, shape: Shape, role: str) -> None:
    if value is not None and broadcast_shape(shape_of(value), shape) != shape:
        raise VerifyException(f"the {role} {[*shape_of(value)]} does not broadcast to {[*shape]}")


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _attribute(value: Property) -> Attribute | None:
    match value:
        case None | Attribute():
            return value
        case bool():
            return UnitAttr() if value else None
        case int() | np.integer():
            return IntegerAttr(int(value), i64)
        case Expr():
            raise NeedsFixedSize(symbols_in(value))
        case float():
            return FloatAttr(float(value), f64)
        case _:
            return DenseArrayBase.from_list(i64, [*map(int, value)])
