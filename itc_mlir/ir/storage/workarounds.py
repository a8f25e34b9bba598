"""xDSL's parser and printer, corrected where they lose or change what they are given.

test/ir/storage/test_workarounds.py shows each fault. A correction can go when its test says so.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects import arith
from xdsl.dialects.builtin import (
    AnyFloat,
    BytesAttr,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    ShapedType,
    TensorType,
    i1,
)
from xdsl.ir import Attribute, Block, Operation
from xdsl.ir.affine import AffineBinaryOpExpr, AffineBinaryOpKind, AffineExpr, AffineMap
from xdsl.parser import AttrParser, Parser
from xdsl.parser.affine_parser import AffineParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.lexer import Input, Position, Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind, StringLiteral
from xdsl.utils.type import have_compatible_shape

from itc_mlir.dialects.itc.constants import dense_array, dense_literal
from itc_mlir.dialects.types import element_of
from itc_mlir.dialects.upstream import is_math_on_tensors, on_elements

_LOCATION_ALIAS = re.compile(r"^#[\w$.]+ *= *loc\(", re.MULTILINE)
_SCALAR_SYNTAX = re.compile(
    r"arith\.(select|index_cast(ui)?|(ext|div|shr)[su]i|trunc[if]|extf|[su]itofp|fpto[su]i)"
)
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


class _AffineParser(AffineParser):
    """xDSL refuses the products and quotients of symbols, with which sizes are computed."""

    def _create_binop_expr(self, lhs: AffineExpr, rhs: AffineExpr, binop: MLIRToken) -> AffineExpr:
        with suppress(NotImplementedError):
            return super()._create_binop_expr(lhs, rhs, binop)
        kind = next(kind for kind in AffineBinaryOpKind if kind.get_token() == binop.text)
        return AffineBinaryOpExpr(kind, lhs, rhs)


def _select_types(parser: Parser) -> tuple[list[Attribute], Attribute]:
    """A condition that is a tensor has its type written before that of the choices."""
    listed = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
    *_, condition, type_ = i1, *listed
    return [condition, type_, type_], type_


def _cast_types(parser: Parser) -> tuple[list[Attribute], Attribute]:
    source = parser.parse_type()
    parser.parse_keyword("to")
    return [source], parser.parse_type()


@cache
def _also_on_tensors(kind: type[Operation]) -> type[Operation]:
    """Stands in for an op of which xDSL reads too little. What it builds is of the real class."""

    def parse(parser: Parser) -> Operation:
        start, bare = parser.pos, parser.Delimiter.NONE
        names = parser.parse_comma_separated_list(bare, parser.parse_unresolved_operand)
        # These flags only allow results that ITC does not choose.
        while parser.parse_optional_keyword_in({"exact", "fastmath", "nneg", "overflow"}):
            parser.parse_optional_comma_separated_list(
                parser.Delimiter.ANGLE, parser.parse_identifier
            )
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        types, result = (_cast_types if len(names) == 1 else _select_types)(parser)
        types = types[-len(names) :]
        operands = parser.resolve_operands(names, types, start)
        return kind.create(operands=operands, result_types=[result], attributes=attributes)

    return type(kind.__name__, (kind,), {"parse": staticmethod(parse), "create": kind.create})


def verify_alone(op: Operation) -> None:
    """Without the ops inside it. xDSL refuses some forms that upstream takes."""
    if is_math_on_tensors(op):
        tensors = [x.type for x in (*op.operands, *op.results) if isinstance(x.type, TensorType)]
        if len(tensors) < len(op.operands) + len(op.results) - isinstance(op, arith.SelectOp):
            raise VerifyException("it mixes tensors and scalars")
        if not all(have_compatible_shape(tensors[0], type_) for type_ in tensors):
            raise VerifyException("the shapes of its tensors differ")
        op = on_elements(op, Block(arg_types=map(element_of, op.operands)).args)
    elif op.name in ("linalg.fill", "tensor.pad", "tensor.reshape"):
        # Their own checks refuse `index` elements, and valid uses of `?`. Legalizing checks them.
        return op.get_irdl_definition().verify(op)  # pyright: ignore[reportAttributeAccessIssue]
    op.verify(verify_nested_ops=False)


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

    def parse_affine_map(self) -> AffineMap:
        return _AffineParser(self._parser_state).parse_affine_map()

    def _get_op_by_name(self, name: str) -> type[Operation]:
        kind = super()._get_op_by_name(name)
        return _also_on_tensors(kind) if _SCALAR_SYNTAX.fullmatch(name) else kind

    def _register_ssa_definition(self, name: str, values: Any, span: Any) -> None:
        # xDSL takes the result of every comparison for a scalar.
        op = values[0].owner
        if isinstance(op, arith.CmpiOp | arith.CmpfOp) and isinstance(op.lhs.type, TensorType):
            op.result._type = TensorType(i1, op.lhs.type.shape, op.lhs.type.encoding)  # pyright: ignore[reportAttributeAccessIssue]
        super()._register_ssa_definition(name, values, span)

    def _parse_alias_def(self) -> None:
        if self._current_token.span.start in self._early_aliases:
            del self.attribute_aliases[self._current_token.text]
        super()._parse_alias_def()

    def parse_comma_separated_list(self, delimiter: Any, parse: Any, context_msg: str = "") -> Any:
        # xDSL prints a `linalg.generic`'s several result types in parentheses, but reads them bare.
        is_linalg = self._parser_state.dialect_stack[-1] == "linalg"
        if is_linalg and parse == self.parse_attribute and self._current_token.text == "(":
            delimiter = self.Delimiter.PAREN
        # It also wants parentheses around the one result type of a branch or a loop.
        reads_types = (
            parse in (self.parse_type, self.parse_attribute) and delimiter == self.Delimiter.PAREN
        )
        if (
            self._parser_state.dialect_stack[-1] == "scf"
            and reads_types
            and self._current_token.text != "("
        ):
            return [parse()]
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
    def print_op(self, op: Operation) -> None:
        is_lanewise = isinstance(op, arith.SelectOp) and isinstance(op.cond.type, TensorType)
        generic = self.print_generic_format
        self.print_generic_format = generic or is_lanewise
        super().print_op(op)
        self.print_generic_format = generic

    def print_attribute(self, attribute: Attribute) -> None:
        # xDSL prints `[0.0, -0.0]` as one repeated value.
        if isinstance(attribute, DenseIntOrFPElementsAttr):
            with suppress(VerifyException):
                literal = dense_literal(dense_array(attribute))
                self.print_string(f"dense<{literal}> : {attribute.type}")
                return
        super().print_attribute(attribute)
