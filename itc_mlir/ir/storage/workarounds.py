"""xDSL's parser and printer, corrected where they lose or change what they are given.

test/ir/storage/test_workarounds.py shows each fault. A correction can go when its test says so.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import (
    AnyFloat,
    BytesAttr,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    ShapedType,
)
from xdsl.ir import Attribute
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.lexer import Input, Position, Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind, StringLiteral

from itc_mlir.dialects.itc.constants import dense_array, dense_literal

_LOCATION_ALIAS = re.compile(r"^#[\w$.]+ *= *loc\(", re.MULTILINE)
_HEX_BITS = re.compile(r'<\s*"0x((?:[0-9A-Fa-f]{2})++)"\s*>\s*:(?=\s*\w+<(?:\d+x)*i1>)')


class _Lexer(MLIRLexer):
    # xDSL's own pattern backtracks exponentially on a string that is not closed.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\.)*+"')

    def _lex_string_literal(self, start_pos: Position) -> MLIRToken:
        # xDSL prints a string that is not ASCII with escapes, and then lexes it as bytes.
        token = super()._lex_string_literal(start_pos)
        if token.kind == MLIRTokenKind.BYTES_LIT and isinstance(token.span, StringLiteral):
            with suppress(UnicodeDecodeError):
                token.span.bytes_contents.decode()
                return Token(MLIRTokenKind.STRING_LIT, token.span)
        return token


@dataclass
class _Element(AttrParser._TensorLiteralElement):
    """In a dense float constant, `0x...` spells the bits. xDSL takes it for a whole number."""

    def to_type(self, parser: AttrParser, type: Any) -> Any:
        if isinstance(type, AnyFloat) and self.span.text.lower().startswith("0x"):
            bits = self.to_int(parser).to_bytes(type.compile_time_size, "little")
            return next(type.iter_unpack(bits))
        return super().to_type(parser, type)


class ExactParser(Parser):
    def __init__(self, context: Context, text: str, name: str = "<string>") -> None:
        super().__init__(context, "", name)
        self._parser_state.lexer = _Lexer(Input(text, name))
        self._resume_from(0)

    def parse_module(self, allow_implicit_module: bool = True) -> Any:
        # MLIR defines location aliases after their uses, and xDSL needs them before.
        self._early_aliases = set[Position]()
        for alias in _LOCATION_ALIAS.finditer(str(self.lexer.input.content)):
            self._resume_from(alias.start())
            self._parse_alias_def()
            self._early_aliases.add(alias.start())
        self._resume_from(0)
        return super().parse_module(allow_implicit_module)

    def _parse_alias_def(self) -> None:
        if self._current_token.span.start in self._early_aliases:
            del self.attribute_aliases[self._current_token.text]
        super()._parse_alias_def()

    def parse_comma_separated_list(self, delimiter: Any, parse: Any, context_msg: str = "") -> Any:
        # xDSL prints a `linalg.generic`'s several result types in parentheses, but reads them bare.
        is_linalg = self._parser_state.dialect_stack[-1] == "linalg"
        if is_linalg and parse == self.parse_attribute and self._current_token.text == "(":
            delimiter = self.Delimiter.PAREN
        return super().parse_comma_separated_list(delimiter, parse, context_msg)

    def _parse_tensor_literal_element(self) -> _Element:
        element = super()._parse_tensor_literal_element()
        return _Element(element.is_negative, element.value, element.span)

    def parse_dense_int_or_fp_elements_attr(self, type: Any) -> DenseIntOrFPElementsAttr:
        # MLIR packs `i1` elements in hex eight to a byte, and xDSL expects one to a byte.
        packed = _HEX_BITS.match(str(self.lexer.input.content), self.pos)
        if type is not None or packed is None:
            return super().parse_dense_int_or_fp_elements_attr(type)
        self._resume_from(packed.end())
        type_, data = (
            self._parse_dense_literal_type(),
            np.frombuffer(bytes.fromhex(packed[1]), np.uint8),
        )
        count = prod(type_.get_shape())
        if len(data) == -(-count // 8):
            data = np.unpackbits(data, count=count, bitorder="little")
        elif len(data) not in (1, count):
            self.raise_error(f"{type_} cannot be made of {len(data)} bytes")
        truths = np.broadcast_to(data != 0, count)
        return DenseIntOrFPElementsAttr(type_, BytesAttr(truths.tobytes()))

    def _parse_builtin_dense_resource_attr(self) -> DenseResourceAttr:
        # xDSL would enter the key in a table that all modules of the process share.
        with self.in_angle_brackets():
            key = self.parse_identifier_or_str_literal()
        self.parse_punctuation(":")
        type_ = self.parse_type()
        if not isinstance(type_, ShapedType):
            self.raise_error(f"a dense_resource needs a tensor type, not {type_}")
        return DenseResourceAttr.from_params(key, type_)


class ExactPrinter(Printer):
    def print_attribute(self, attribute: Attribute) -> None:
        # xDSL prints `[0.0, -0.0]` as one repeated value.
        if isinstance(attribute, DenseIntOrFPElementsAttr):
            with suppress(VerifyException):
                literal = dense_literal(dense_array(attribute))
                self.print_string(f"dense<{literal}> : {attribute.type}")
                return
        super().print_attribute(attribute)
