"""Pieces of custom syntax that xDSL's own directives do not print exactly."""

from typing import Any, cast

from xdsl.dialects.builtin import FloatAttr, IntegerAttr, f64, i64
from xdsl.ir import Attribute
from xdsl.irdl import IRDLOperation
from xdsl.irdl.declarative_assembly_format import (
    AttributeVariable,
    CustomDirective,
    ParsingState,
    PrintingState,
    irdl_custom_directive,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from itc_mlir.dialects.dims import DimsAttr, dims_attribute, parse_dims
from itc_mlir.support.sizes import Dim, is_fixed


def float_literal(digits: str) -> str:
    """Python's shortest spelling of a number, with the decimal point that MLIR requires."""
    mantissa, e, exponent = digits.partition("e")
    return f"{mantissa}.0{e}{exponent}" if mantissa.lstrip("-").isdigit() else digits


@irdl_custom_directive
class Real(CustomDirective):
    """A bare `f64` property. xDSL prints some in a hex form that it then cannot parse."""

    number: AttributeVariable

    def parse(self, parser: Parser, state: ParsingState) -> None:
        sign = -1.0 if parser.parse_optional_punctuation("-") else 1.0
        word = parser.parse_optional_keyword("inf") or parser.parse_optional_keyword("nan")
        self.number.set(state, FloatAttr(sign * float(word or parser.parse_number()), f64))

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        number = self.number.get(op)
        assert isinstance(number, FloatAttr)
        state.print_whitespace(printer)
        printer.print_string(float_literal(repr(number.value.data)))

    def is_present(self, op: IRDLOperation) -> bool:
        return self.number.is_present(op)

    def is_anchorable(self) -> bool:
        return self.number.is_anchorable()


@irdl_custom_directive
class Sizes(CustomDirective):
    """A list of sizes, such as `[0, tokens - 1]`."""

    sizes: AttributeVariable

    def parse(self, parser: Parser, state: ParsingState) -> None:
        self.sizes.set(state, dims_attribute(parse_dims(parser)))

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        state.print_whitespace(printer)
        printer.print_string(str([*cast(DimsAttr, self.sizes.get(op)).get_values()]))


@irdl_custom_directive
class Size(CustomDirective):
    """A bare integer, or in brackets a size that varies."""

    size: AttributeVariable

    def parse(self, parser: Parser, state: ParsingState) -> None:
        number = parser.parse_optional_integer(allow_boolean=False)
        dims = parse_dims(parser) if number is None else (number,)
        if len(dims) != 1:
            parser.raise_error("expected one size")
        self.size.set(state, size_attribute(dims[0]))

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        size = size_in(self.size.get(op))
        state.print_whitespace(printer)
        printer.print_string(str(size if is_fixed(size) else [size]))


def size_attribute(size: Dim) -> Attribute:
    return IntegerAttr(int(size), i64) if is_fixed(size) else DimsAttr((size,))


def size_in(attribute: Any) -> Dim:
    return attribute.data[0] if isinstance(attribute, DimsAttr) else attribute.value.data
