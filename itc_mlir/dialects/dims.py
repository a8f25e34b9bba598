"""Sizes in the IR: `tensor<?x?x384xf32, #itc.dims<[batch, tokens, 384]>>`."""

from collections.abc import Iterable

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseArrayBase,
    IndexType,
    MemRefType,
    NoneAttr,
    TensorType,
    i64,
)
from xdsl.ir import Attribute, Data, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from itc_mlir.support.sizes import Dim, is_fixed, is_from_data, parse_dim, symbol


@irdl_attr_definition
class DimsAttr(Data[tuple[Dim, ...]]):
    """A list of sizes. It reads like the `array<i64>` that holds a list of fixed ones."""

    name = "itc.dims"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[Dim, ...]:
        with parser.in_angle_brackets():
            return parse_dims(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{[*self.data]}>")

    def get_values(self) -> tuple[Dim, ...]:
        return self.data

    def __len__(self) -> int:
        return len(self.data)


def dims_attribute(dims: Iterable[Dim]) -> Attribute:
    dims = tuple(dims)
    return DenseArrayBase.from_list(i64, [*map(int, dims)]) if is_fixed(*dims) else DimsAttr(dims)


def split_shape(shape: Iterable[Dim]) -> tuple[list[int], Attribute]:
    """A type's extents, with `?` for those that vary, and the attribute that says what they are."""
    dims = tuple(dim if not is_fixed(dim) else int(dim) for dim in shape)
    extents = [dim if is_fixed(dim) else DYNAMIC_INDEX for dim in dims]
    return extents, NoneAttr() if is_fixed(*dims) else DimsAttr(dims)


def parse_dims(parser: AttrParser) -> tuple[Dim, ...]:
    return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: _dim(parser)))


def _dim(parser: AttrParser) -> Dim:
    start, words, depth = parser.pos, list[str](), 0
    while (word := parser._current_token.text) not in ("", "]", ">") and (depth or word != ","):
        depth += (word == "(") - (word == ")")
        words.append(parser._consume_token().text)
    try:
        return parse_dim(" ".join(words))
    except ValueError as error:
        parser.raise_error(str(error), start)


@irdl_op_definition
class ExtentOp(IRDLOperation):
    """A size as an `index`, for the linalg and loop stages."""

    name = "itc.extent"
    size = prop_def(DimsAttr)
    result = result_def(IndexType)
    traits = traits_def(Pure())

    def __init__(self, dim: Dim) -> None:
        super().__init__(result_types=[IndexType()], properties={"size": DimsAttr((dim,))})

    @property
    def dim(self) -> Dim:
        return self.size.get_values()[0]

    def verify_(self) -> None:
        if len(self.size) != 1:
            raise VerifyException("it takes one size")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" [{self.dim}]")

    @classmethod
    def parse(cls, parser: Parser) -> "ExtentOp":
        size = DimsAttr(parse_dims(parser))
        return cls.create(result_types=[IndexType()], properties={"size": size})


@irdl_op_definition
class BindSizeOp(IRDLOperation):
    """Give a size that depends on the data its value, an `i64` scalar. Later ops may use it.

    The run fails unless the value lies between 0 and the bound.
    """

    name = "itc.bind_size"
    count = operand_def()
    sizes = prop_def(DimsAttr)

    def __init__(self, count: SSAValue, name: str, bound: Dim) -> None:
        super().__init__(operands=[count], properties={"sizes": DimsAttr((symbol(name), bound))})

    @property
    def symbol(self) -> str:
        return str(self.sizes.data[0])

    @property
    def bound(self) -> Dim:
        return self.sizes.data[1]

    def verify_(self) -> None:
        if len(self.sizes) != 2 or not is_from_data(self.symbol):
            raise VerifyException("it takes a name such as u0, and a bound")
        if self.count.type not in (TensorType(i64, []), MemRefType(i64, [1])):
            raise VerifyException("the value must be a tensor<i64>")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.symbol} = ")
        printer.print_operand(self.count)
        printer.print_string(f" at_most [{self.bound}] : {self.count.type}")

    @classmethod
    def parse(cls, parser: Parser) -> "BindSizeOp":
        name = parser.parse_identifier()
        parser.parse_punctuation("=")
        count = parser.parse_unresolved_operand()
        parser.parse_keyword("at_most")
        sizes = DimsAttr((symbol(name), *parse_dims(parser)))
        parser.parse_punctuation(":")
        operand = parser.resolve_operand(count, parser.parse_type())
        return cls.create(operands=[operand], properties={"sizes": sizes})
