"""A quantization plan as bytes, in which what several layers share stays shared."""

from dataclasses import fields
from typing import Any

import msgspec
import numpy as np

from itc_mlir.transforms.quantization.equalization import Equalization
from itc_mlir.transforms.quantization.plan import (
    Bfloat16Plan,
    DynamicRange,
    FloatPlan,
    InputPlan,
    LayerPlan,
    Plan,
    StaticRange,
)
from itc_mlir.transforms.quantization.weights import Grid

_CLASSES = [
    LayerPlan,
    InputPlan,
    Equalization,
    StaticRange,
    DynamicRange,
    Grid,
    Bfloat16Plan,
    FloatPlan,
]


def encode_plan(plan: Plan) -> bytes:
    """A table of values, in which each refers to its fields by their rows."""
    rows, numbers = list[Any](), dict[int, int]()

    def row_of(value: Any) -> int:
        if id(value) not in numbers:
            if type(value) in _CLASSES:
                members = [row_of(getattr(value, field.name)) for field in fields(value)]
                rows.append(("object", _CLASSES.index(type(value)), members))
            elif isinstance(value, np.ndarray | np.generic):
                rows.append(("array", value.dtype.name, value.shape, value.tobytes()))
            else:
                rows.append(("plain", value))
            numbers[id(value)] = len(rows) - 1
        return numbers[id(value)]

    layers = {name: row_of(layer) for name, layer in plan.items()}
    return msgspec.msgpack.encode((rows, layers))


def decode_plan(data: bytes) -> Plan:
    rows, layers = msgspec.msgpack.decode(data)
    values = list[Any]()
    for row in rows:
        match row:
            case "object", number, members:
                values.append(_CLASSES[number](*(values[member] for member in members)))
            case "array", dtype, shape, contents:
                values.append(np.frombuffer(contents, dtype).reshape(shape))
            case _, plain:
                values.append(plain)
    return {name: values[number] for name, number in layers.items()}
