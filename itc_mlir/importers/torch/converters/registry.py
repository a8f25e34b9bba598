"""The table of converters, and what a converter knows about the call that it imports.

A converter takes a `Call` and then the op's arguments as its schema orders them, with defaults
filled in and a `Value` for each tensor. It returns a `Value` for each result, or None for one that
it cannot give. It refuses by raising `UnsupportedError`; so does an argument that it does not take.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from itc_mlir.dialects.types import DType, Shape
from itc_mlir.importers.graph.values import GraphBuilder, Operand, Value
from itc_mlir.importers.torch.private import OpOverload, name_of, schema_of
from itc_mlir.importers.torch.symbols import symbols_of
from itc_mlir.importers.torch.tensors import computed_dtype, stored_dtype
from itc_mlir.support import extensions
from itc_mlir.support.sizes import NeedsFixedSize

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[OpOverload | str, Callable[..., Any]] = {}
"""By op, or by its name if it belongs to a library that may not be loaded."""

_SHOWN_BY_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
"""Keywords that no converter takes, since the traced result already tells their effect."""


@dataclass(frozen=True)
class Call:
    builder: GraphBuilder
    op: OpOverload
    results: Sequence[Any]
    """The fake tensors that the trace gave."""
    fake_args: Sequence[Any]
    fake_kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        return name_of(self.op)

    @property
    def shape(self) -> Shape:
        """The shape of the first result."""
        return self.shapes[0]

    @property
    def shapes(self) -> list[Shape]:
        return [
            () if fake is None else symbols_of(self.builder).shape(fake) for fake in self.results
        ]

    @property
    def symbols(self) -> set[str]:
        """Those in its arguments and results. Running PyTorch on them would fix their sizes."""
        return symbols_of(self.builder).names_among(
            (self.results, self.fake_args, {**self.fake_kwargs})
        )

    def require_fixed_sizes(self) -> None:
        if self.symbols:
            raise NeedsFixedSize(self.symbols)

    @property
    def dtype(self) -> DType:
        """The dtype in which the first result is computed."""
        return computed_dtype(self.results[0].dtype)

    def promote(self, operand: Operand) -> Value:
        """A tensor or number in the dtype of the result."""
        return self.builder.value(operand, self.dtype)

    def rounded(self, operand: Operand, dtype: torch.dtype) -> Value:
        """The operand with the precision of `dtype`, though half precision stays widened."""
        return self.builder.value(operand, stored_dtype(dtype)).cast(computed_dtype(dtype))

    def convert(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        positional, keywords = list(args), dict[str, Any]()
        for argument in schema_of(self.op).arguments[len(args) :]:
            value = kwargs.get(argument.name, argument.default_value)
            if not argument.kwarg_only:
                positional.append(value)
            elif argument.name not in _SHOWN_BY_THE_RESULT:
                keywords[argument.name] = value
        converter: Any = converter_of(self.op)
        return converter(self, *positional, **keywords)


def converts(names: str) -> Callable[[Converter], Converter]:
    """Register a converter for ops named as in `"add.Tensor relu prims::neg"`.

    An op that this version of PyTorch lacks is skipped, since no trace can hold it.
    """

    def register(converter: Converter) -> Converter:
        for name in names.split():
            namespace, _, qualified = name.rpartition("::")
            op, _, overload = qualified.partition(".")
            if namespace in ("", "prims"):
                packet = getattr(getattr(torch.ops, namespace or "aten"), op, None)
                if found := getattr(packet, overload or "default", None):
                    CONVERTERS[found] = converter
            else:
                CONVERTERS[name] = converter
        return converter

    return register


def converter_of(op: OpOverload) -> Callable[..., Any] | None:
    extensions.load_installed()
    if added := extensions.CONVERTERS.get(op.name()):
        return lambda call, *args, **kwargs: added(*args, **kwargs)
    return CONVERTERS.get(op) or CONVERTERS.get(op.name())


def per_axis(values: int | Sequence[int], rank: int) -> Shape:
    """A window option with one entry per axis, where PyTorch also accepts one for all."""
    listed = [values] if isinstance(values, int) else list(values)
    return tuple(listed * rank if len(listed) == 1 else listed)
