"""The table of converters, and what a converter knows about the node that it imports.

A converter takes a `Node`, the node's inputs in order, and its attributes by their names in lower
case. A leading underscore marks an attribute that has no effect here. Any other attribute that it
does not take is refused. It returns `NotImplemented` to get the standard's definition of the op.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from itc_mlir.dialects.types import BOOL, F32, FLOATS, HALVES, INTEGERS, DType
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import GraphBuilder, Value

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}
"""By the op's name, after its domain if it has one."""
MICROSOFT = "com.microsoft"
NEWEST_OPSET = 29
"""The converters know nothing of what a later opset changes in an op."""


class Tensors(tuple[Value, ...]):
    """An ONNX sequence, whose length is known at compile time."""


@dataclass
class Session:
    """What the nodes of one import share."""

    seed: Value
    """That of the random ops. Each round of a loop has its own."""
    decided: set[Hashable]
    """The kinds of `If` that keep only the example's branch."""
    draws: int = 0
    """How many random ops there have been."""
    runtime_rounds: bool = False


@dataclass(frozen=True)
class Subgraph:
    """Calling it imports its nodes at that place."""

    proto: onnx.GraphProto
    build: Callable[..., list[Value]]

    def __call__(self, *inputs: Value) -> list[Value]:
        return self.build(*inputs)


class AlreadyRefused(Exception):
    """A node of a subgraph or of a local function has been refused under its own name."""


class StartAgain(Exception):
    """The import has learnt something that changes the ops which it has built."""


@dataclass(frozen=True)
class Node:
    builder: GraphBuilder
    op: str
    opset: int
    outputs: Sequence[str]
    """An optional output that is left out has no name."""
    session: "Session"

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])


def converts(names: str, domain: str = "") -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update({f"{domain}.{name}".lstrip("."): converter for name in names.split()})
        return converter

    return register


def dtype_for(element_type: int) -> DType:
    refuse_if(not element_type, "a type is missing")
    return supported(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type)))


def supported(dtype: DType) -> DType:
    name = "string" if dtype.kind in "OSU" else dtype
    refuse_if(dtype not in (BOOL, *INTEGERS, *FLOATS), f"{name} tensors are not supported")
    return dtype


def widened(x: Value) -> Value:
    """Half precision is computed in float32, as it is for PyTorch's models."""
    return x.cast(F32) if x.dtype in HALVES else x
