"""Pieces of custom syntax that xDSL's own directives do not print exactly."""

from xdsl.dialects.builtin import FloatAttr, f64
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
