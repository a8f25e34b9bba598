"""Weights and small constants."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from xdsl.dialects.builtin import BytesAttr, DenseIntOrFPElementsAttr, StringAttr, TensorType
from xdsl.ir import Attribute, Data, Operation, SSAValue
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, prop_def, result_def
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from itc_mlir.dialects.itc.base import ItcOp, require
from itc_mlir.dialects.itc.syntax import float_literal
from itc_mlir.dialects.types import (
    BOOL,
    FLOATS,
    Array,
    dtype_of,
    shape_of,
    storage_dtype,
    tensor_type,
)
from itc_mlir.support.errors import FormatError

_MOST_INLINE_ELEMENTS = 8


@dataclass(frozen=True, eq=False)
class Weight:
    """A named read-only array. A module that was parsed without its weights file has no array."""

    name: str
    array: Array | None = None

    @cached_property
    def digest(self) -> str:
        """A hash of the array's dtype, shape and values."""
        if self.array is None:
            return ""
        hashed = hashlib.sha256(f"{self.array.dtype}{self.array.shape}".encode())
        hashed.update(np.ascontiguousarray(self.array).reshape(-1).view(np.uint8).data)
        return hashed.hexdigest()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Weight) or self.name != other.name:
            return False
        return self.array is other.array or self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.name)


@irdl_attr_definition
class WeightAttr(Data[Weight]):
    """Carries a `Weight` in memory, and prints as its name alone."""

    name = "itc.weight"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Weight:
        with parser.in_angle_brackets():
            return Weight(parser.parse_str_literal())

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_attribute(StringAttr(self.data.name))


@irdl_op_definition
class ParameterOp(ItcOp):
    """A weight, which lives under its name in the safetensors file beside the `.mlir`."""

    name = "itc.parameter"
    weight = prop_def(WeightAttr)
    result = result_def(TensorType)

    def __init__(self, name: str, array: Array) -> None:
        frozen = array.view()
        frozen.flags.writeable = False
        weight = WeightAttr(Weight(name, frozen))
        self._build([], tensor_type(array.shape, array.dtype), weight=weight)

    @property
    def array(self) -> Array:
        if self.weight.data.array is None:
            name = self.weight.data.name
            raise FormatError(f"parameter {name!r} has no values: its weights file is missing")
        return self.weight.data.array

    def shape_rule(self) -> TensorType:
        array = self.weight.data.array
        if array is None:
            return tensor_type(shape_of(self.result), dtype_of(self.result))
        return tensor_type(array.shape, array.dtype)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_attribute(StringAttr(self.weight.data.name))
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_attribute(self.result.type)

    @classmethod
    def parse(cls, parser: Parser) -> "ParameterOp":
        weight = WeightAttr(Weight(parser.parse_str_literal(" (the parameter's name)")))
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        return cls.create(
            result_types=[parser.parse_type()], properties={"weight": weight}, attributes=attributes
        )


@irdl_op_definition
class ConstantOp(ItcOp):
    """A small array that is written in the text."""

    name = "itc.constant"
    value = prop_def(DenseIntOrFPElementsAttr)
    result = result_def(TensorType)

    def __init__(self, array: ArrayLike) -> None:
        self._build([], value=dense_attribute(np.asarray(array)))

    @property
    def array(self) -> Array:
        return dense_array(self.value)

    def shape_rule(self) -> TensorType:
        shape, dtype = shape_of(self.value.type), dtype_of(self.value.type)
        size = int(np.prod(shape)) * dtype.itemsize
        held = len(self.value.data.data)
        require(held == size, f"{self.value.type} takes {size} bytes, but the value has {held}")
        return tensor_type(shape, dtype)

    def print(self, printer: Printer) -> None:
        printer.print_op_attributes(self.attributes)
        printer.print_string(f" dense<{dense_literal(self.array)}> : {self.result.type}")

    @classmethod
    def parse(cls, parser: Parser) -> "ConstantOp":
        attributes = parser.parse_optional_attr_dict()
        value = parser.parse_attribute()
        if not isinstance(value, DenseIntOrFPElementsAttr):
            parser.raise_error("expected dense<...> and a tensor type")
        return cls.create(
            result_types=[value.type], properties={"value": value}, attributes=attributes
        )


def parameter_of_type(weight: Weight, type_: Attribute) -> ParameterOp:
    """Unlike the constructor, this takes a weight that has no array."""
    return ParameterOp.create(result_types=[type_], properties={"weight": WeightAttr(weight)})


def constant_op(array: ArrayLike, name: str = "constant") -> ParameterOp | ConstantOp:
    """An op that gives `array`: inline if it is tiny, else a parameter called `name`."""
    array = np.asarray(array)
    return ConstantOp(array) if array.size <= _MOST_INLINE_ELEMENTS else ParameterOp(name, array)


def constant_value(value: SSAValue | None) -> Array | None:
    """The array behind a constant or a parameter, or None if its values are not known."""
    match op := value and value.owner:
        case ParameterOp():
            return op.weight.data.array
        case Operation(name="itc.constant" | "arith.constant"):
            held = op.properties["value"]
            return dense_array(held) if isinstance(held, DenseIntOrFPElementsAttr) else None
    return None


def dense_attribute(array: Array) -> DenseIntOrFPElementsAttr:
    data = array.astype(storage_dtype(array.dtype)).tobytes()
    return DenseIntOrFPElementsAttr(tensor_type(array.shape, array.dtype), BytesAttr(data))  # pyright: ignore[reportArgumentType]


def dense_array(attribute: DenseIntOrFPElementsAttr) -> Array:
    dtype = dtype_of(attribute.type)
    # xDSL holds `true` as -1.
    stored = np.frombuffer(attribute.data.data, np.int8 if dtype == BOOL else storage_dtype(dtype))
    return stored.astype(dtype, copy=False).reshape(shape_of(attribute.type))


def dense_literal(array: Array) -> str:
    """What stands inside `dense<>`. Unlike xDSL's own printing, it parses back bit for bit."""
    if array.size == 0:
        return ""
    bits = np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
    shown = array.reshape(-1)[0] if (bits == bits[0]).all() else array
    if array.dtype in FLOATS and not np.isfinite(shown).all():
        return f'"0x{shown.tobytes().hex().upper()}"'
    return _nested(shown)


def _nested(item: Array) -> str:
    if item.ndim:
        return f"[{', '.join(map(_nested, item))}]"
    if item.dtype not in FLOATS:
        return str(bool(item)).lower() if item.dtype == BOOL else str(int(item))
    return float_literal(str(item.astype(np.float64 if item.itemsize == 8 else np.float32)))
