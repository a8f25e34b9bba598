"""A parser that refuses what is past the limits, before it spends the memory or the stack."""

from collections.abc import Callable
from functools import wraps
from math import prod
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import (
    BytesAttr,
    DenseIntOrFPElementsAttr,
    IntegerType,
    ShapedType,
    TensorType,
)

from itc_mlir.ir.storage.workarounds import ExactParser
from itc_mlir.support.limits import MOST_AXES, MOST_ELEMENTS, MOST_EXPANSION, MOST_NESTING

_WIDEST_INTEGER = 128


def _nesting(parse: Callable[..., Any]) -> Any:
    @wraps(parse)
    def counted(self: "BoundedParser", *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            self._reach(self._depth)
            return parse(self, *args, **kwargs)
        finally:
            self._depth -= 1

    return counted


class BoundedParser(ExactParser):
    def __init__(self, context: Context, text: str, name: str = "<string>") -> None:
        super().__init__(context, text, name)
        self._depth = self._deepest = self._expansion = 0
        self._most_expansion = MOST_EXPANSION + 4 * len(text)
        self._aliases: dict[str, tuple[int, int]] = {}
        """The length and the depth that each one has when it is written out."""
        self._is_repeated = False
        self._repeated_type: Any = None

    parse_optional_region = _nesting(ExactParser.parse_optional_region)
    parse_optional_attribute = _nesting(ExactParser.parse_optional_attribute)
    _parse_location = _nesting(ExactParser._parse_location)

    @_nesting
    def parse_optional_type(self) -> Any:
        type_ = super().parse_optional_type()
        if isinstance(type_, ShapedType):
            shape = type_.get_shape()
            if len(shape) > MOST_AXES:
                self.raise_error(f"a tensor has over {MOST_AXES} axes")
            if prod(max(extent, 1) for extent in shape) > MOST_ELEMENTS:
                self.raise_error(f"a tensor is past the limit of {MOST_ELEMENTS:,} elements")
        return type_

    def _parse_optional_integer_or_float_type(self) -> Any:
        type_ = super()._parse_optional_integer_or_float_type()
        if isinstance(type_, IntegerType) and type_.bitwidth > _WIDEST_INTEGER:
            self.raise_error(f"an integer is past the limit of {_WIDEST_INTEGER} bits")
        return type_

    def _parse_alias_def(self) -> None:
        name, start = self._current_token.text, self.pos
        expansion, self._deepest = self._expansion, 0
        super()._parse_alias_def()
        self._aliases[name] = (self.pos - start + self._expansion - expansion, self._deepest)

    def _parse_extended_type_or_attribute(self, name: str, is_type: Any = True) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        if alias := self._aliases.get(f"{'!' if is_type else '#'}{name}"):
            length, depth = alias
            self._reach(self._depth + depth - 1)
            self._expand(length)
        return super()._parse_extended_type_or_attribute(name, is_type)

    def parse_dense_int_or_fp_elements_attr(self, type: Any) -> DenseIntOrFPElementsAttr:
        """xDSL would repeat a single value in a Python list, at 50 bytes and 1 µs an element."""
        self._is_repeated, self._repeated_type = False, None
        value = super().parse_dense_int_or_fp_elements_attr(type)
        if (whole := self._repeated_type) is None:
            return value
        return DenseIntOrFPElementsAttr(whole, BytesAttr(value.data.data * prod(whole.get_shape())))

    @_nesting
    def _parse_tensor_literal(self) -> Any:
        elements, shape = super()._parse_tensor_literal()
        self._is_repeated = not shape
        return elements, shape

    def _parse_dense_literal_type(self) -> Any:
        type_ = super()._parse_dense_literal_type()
        self._expand(prod(type_.get_shape()) * type_.element_type.compile_time_size)
        if not self._is_repeated:
            return type_
        self._repeated_type = type_
        return TensorType(type_.element_type, [])

    def _reach(self, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > MOST_NESTING:
            self.raise_error(f"the text is nested past the limit of {MOST_NESTING} levels")

    def _expand(self, size: int) -> None:
        self._expansion += size
        if self._expansion > self._most_expansion:
            self.raise_error(
                f"aliases and repeated values expand past the limit of {MOST_EXPANSION:,} bytes"
            )
