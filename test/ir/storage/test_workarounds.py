"""Each test shows a fault of xDSL, and then that ITC does not have it."""

import io

import numpy as np
import pytest
from xdsl.dialect_interfaces.op_asm import OpAsmDialectInterface
from xdsl.dialects.builtin import Builtin, StringAttr
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError
from xdsl.utils.mlir_lexer import MLIRLexer

from itc_mlir.dialects.itc.constants import dense_array, dense_attribute
from itc_mlir.ir.storage import new_context, parse
from itc_mlir.ir.storage.workarounds import ExactParser, ExactPrinter
from itc_mlir.support.errors import FormatError


def attribute(parser, text):
    return parser(new_context(), text).parse_attribute()


def test_hex_float_elements():
    text = "dense<[0xFF800000, 0x4996B438]> : tensor<2xf32>"
    assert dense_array(attribute(Parser, text)).tolist() != [-np.inf, 1234567]
    assert dense_array(attribute(ExactParser, text)).tolist() == [-np.inf, 1234567]


def test_zeros_of_both_signs():
    zeros, stream = dense_attribute(np.float32([0.0, -0.0])), io.StringIO()
    ExactPrinter(stream=stream).print_attribute(zeros)
    assert attribute(ExactParser, str(zeros)) != zeros
    assert attribute(ExactParser, stream.getvalue()) == zeros


def test_strings_beyond_ascii():
    name = StringAttr("größe")
    assert attribute(Parser, str(name)) != name
    assert attribute(ExactParser, str(name)) == name


def test_a_string_that_is_not_closed():
    # xDSL's time doubles with each character, so its fault can only be shown in its pattern.
    assert "]+|" in MLIRLexer._unescaped_characters_regex.pattern
    with pytest.raises(FormatError, match="closing string literal"):
        parse('"' + "x" * 1000)


def test_location_aliases_after_their_uses():
    text = 'module {} loc(#loc1)\n#loc = loc("a.py":1:2)\n#loc1 = loc("stem"(#loc))'
    with pytest.raises(ParseError):
        Parser(new_context(), text).parse_module()
    assert str(parse(text).location) == 'loc("stem"("a.py":1:2))'


def test_resources_are_not_global():
    table = Builtin.get_interface(OpAsmDialectInterface)._blob_storage
    attribute(ExactParser, "dense_resource<ours> : tensor<1xf32>")
    attribute(Parser, "dense_resource<theirs> : tensor<1xf32>")
    assert "theirs" in table
    assert "ours" not in table


def test_a_value_read_before_it_is_defined():
    text = "func.func @main() {\n %0 = itc.relu %0 : tensor<f32>\n func.return\n}"
    Parser(new_context(), text).parse_module().verify()
    with pytest.raises(FormatError, match=r"2:2: .* not yet defined"):
        parse(text)
