"""The named products, convolutions, pools and elementwise ops, each defined by a row of a table."""

from abc import ABC
from collections.abc import Sequence
from functools import cache
from typing import ClassVar, Self

from xdsl.dialects.builtin import (
    AffineMapAttr,
    ArrayAttr,
    DenseIntOrFPElementsAttr,
    TensorType,
    i64,
)
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.linalg.ops import YieldOp
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.ir.affine import AffineExpr
from xdsl.irdl import AttrSizedOperandSegments, irdl_op_definition, opt_prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from itc_mlir.dialects.itc.base import require
from itc_mlir.dialects.structured.functions import (
    FUNCTIONS,
    ElementwiseKindAttr,
    TypeFnAttr,
    applied,
    converted,
)
from itc_mlir.dialects.structured.nests import (
    StructuredOp,
    iterators_of,
    maps_of,
    parse_operands,
    print_operands,
    rank_of,
)
from itc_mlir.dialects.types import element_of

_PRODUCTS = {
    "dot": "k,k,",
    "matvec": "mk,k,m",
    "vecmat": "k,kn,n",
    "matmul": "mk,kn,mn",
    "matmul_transpose_a": "km,kn,mn",
    "matmul_transpose_b": "mk,nk,mn",
    "batch_matvec": "bmk,bk,bm",
    "batch_vecmat": "bk,bkn,bn",
    "batch_matmul": "bmk,bkn,bmn",
    "batch_matmul_transpose_a": "bkm,bkn,bmn",
    "batch_matmul_transpose_b": "bmk,bnk,bmn",
    "batch_reduce_matmul": "bmk,bkn,mn",
    "mmt4d": "mkil,nkjl,mnij",
    "quantized_matmul": "mk,kn,mn",
    "quantized_batch_matmul": "bmk,bkn,bmn",
    "contract": "",
}
"""The loops along the axes of both inputs and of the result. `contract` states its own maps."""

_WINDOWS = """
    conv_1d conv_2d conv_3d
    conv_1d_ncw_fcw conv_1d_nwc_wcf conv_3d_ncdhw_fcdhw conv_3d_ndhwc_dhwcf
    conv_2d_nchw_fchw conv_2d_nhwc_hwcf conv_2d_nhwc_fhwc
    conv_2d_ngchw_gfchw conv_2d_ngchw_fgchw conv_2d_nhwgc_gfhwc
    depthwise_conv_1d_ncw_cw depthwise_conv_1d_nwc_wc depthwise_conv_1d_nwc_wcm
    depthwise_conv_2d_nchw_chw depthwise_conv_2d_nhwc_hwc depthwise_conv_2d_nhwc_hwcm
    depthwise_conv_3d_ncdhw_cdhw depthwise_conv_3d_ndhwc_dhwc depthwise_conv_3d_ndhwc_dhwcm
    pooling_ncw_sum pooling_ncw_max pooling_nchw_sum pooling_nchw_max
    pooling_nwc_sum pooling_nwc_max pooling_nwc_min
    pooling_nhwc_sum pooling_nhwc_max pooling_nhwc_min
    pooling_nwc_max_unsigned pooling_nwc_min_unsigned
    pooling_nhwc_max_unsigned pooling_nhwc_min_unsigned
    conv_2d_nchw_fchw_q conv_2d_nhwc_hwcf_q conv_2d_nhwc_fhwc_q conv_3d_ndhwc_dhwcf_q
    conv_2d_ngchw_gfchw_q conv_2d_nhwgc_gfhwc_q
    depthwise_conv_2d_nhwc_hwc_q depthwise_conv_2d_nhwc_hwcm_q
    pooling_ndhwc_sum pooling_ndhwc_max pooling_ndhwc_min
"""
"""These names spell out their layouts."""

_ELEMENTWISE = """
    abs add ceil copy div div_unsigned elementwise erf exp floor log max min mul negf powf
    reciprocal round rsqrt select sqrt square sub tanh
"""
"""`elementwise` names its function in its `kind`."""
_KEYWORDS = ("kind", "indexing_maps")

NAMES = (*_PRODUCTS, *_WINDOWS.split(), *_ELEMENTWISE.split())


class NamedOp(StructuredOp, ABC):
    LOOPS: ClassVar[str | None]
    """As in `_PRODUCTS`, where a capital is a window's loop along its small letter's axis."""
    FUNCTION: ClassVar[str]
    """What combines a term with the result, or for an elementwise op, the inputs."""

    strides = opt_prop_def(DenseIntOrFPElementsAttr)
    dilations = opt_prop_def(DenseIntOrFPElementsAttr)
    indexing_maps = opt_prop_def(ArrayAttr[AffineMapAttr])
    cast = opt_prop_def(TypeFnAttr)
    kind = opt_prop_def(ElementwiseKindAttr)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    @classmethod
    def of(
        cls, inputs: Sequence[SSAValue], output: SSAValue, settings: dict[str, Attribute]
    ) -> Self:
        own = cls.get_irdl_definition().properties
        return cls.build(
            operands=[inputs, [output]],
            result_types=[[output.type] if isinstance(output.type, TensorType) else []],
            properties={name: value for name, value in settings.items() if name in own},
            attributes={name: value for name, value in settings.items() if name not in own},
            regions=[cls._body([*inputs, output], settings)],
        )

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        if self.indexing_maps is not None:
            return self.indexing_maps
        if self.LOOPS is None:
            ranks = [*map(rank_of, self.operands)]
            return maps_of(ranks[-1], *map(range, ranks))
        require(self.LOOPS, "it needs indexing_maps")
        image, other, result = self.LOOPS.split(",")
        letters = dict.fromkeys(result + other + image)
        loops = {letter: AffineExpr.dimension(n) for n, letter in enumerate(letters)}
        space = [letter for letter in image if letter.upper() in loops]
        steps = [_per_axis(given, len(space)) for given in (self.strides, self.dilations)]
        windows = {
            axis: loops[axis] * stride + loops[axis.upper()] * dilation
            for axis, stride, dilation in zip(space, *steps, strict=True)
        }
        zero_points = [""] * (len(self.inputs) - 2)
        rows = ([loops[letter] for letter in row] for row in (other, *zero_points, result))
        return maps_of(len(loops), [windows.get(x, loops[x]) for x in image], *rows)

    def get_iterator_types(self) -> ArrayAttr[IteratorTypeAttr]:
        return iterators_of(self.get_indexing_maps())

    @classmethod
    def _body(cls, operands: Sequence[SSAValue], settings: dict[str, Attribute]) -> Region:
        block = Block(arg_types=map(element_of, operands))
        *inputs, total = block.args
        kind, cast = settings.get("kind"), settings.get("cast")
        function = kind.data if isinstance(kind, ElementwiseKindAttr) else cls.FUNCTION
        is_unsigned = cast == TypeFnAttr("cast_unsigned") or function.endswith("_unsigned")

        def term(x: SSAValue, *zero_point: SSAValue) -> SSAValue:
            x, *zero = (converted(block, one, total.type, is_unsigned) for one in (x, *zero_point))
            return applied(block, "sub", x, *zero) if zero else x

        if function == "copy":
            (result,) = map(term, inputs)
        elif cls.LOOPS is None:
            require(function in FUNCTIONS, f"{cls.name} needs a kind that names a function")
            result = applied(block, function, *inputs)
        else:
            count = 4 if "quantized" in cls.name or cls.name.endswith("_q") else 2
            require(len(inputs) == count, f"{cls.name} takes {count} inputs")
            result = term(*inputs[::2])
            if not cls.name.startswith("linalg.pooling"):
                result = applied(block, "mul", result, term(*inputs[1::2]))
            result = applied(block, function, total, result)
        block.add_op(YieldOp(result))
        return Region(block)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        settings = dict[str, Attribute]()
        for key in _KEYWORDS:
            if parser.parse_optional_keyword(key):
                parser.parse_punctuation("=")
                settings[key] = parser.parse_attribute()
        settings |= parser.parse_optional_attr_dict()
        inputs, (output, *more) = parse_operands(parser)
        op = cls.of(inputs, output, settings | parser.parse_optional_attr_dict())
        stated = (parser.parse_type(),) if parser.parse_optional_punctuation("->") else ()
        require(not more and stated == op.result_types, "the result must have the type of outs")
        return op

    def print(self, printer: Printer) -> None:
        for key in filter(self.properties.__contains__, _KEYWORDS):
            printer.print_string(f" {key} = ")
            printer.print_attribute(self.properties[key])
        others = ("cast", "dilations", "strides")
        settings = {key: self.properties[key] for key in others if key in self.properties}
        printer.print_op_attributes(settings | self.attributes)
        print_operands(printer, self)
        for type_ in self.result_types:
            printer.print_string(" -> ")
            printer.print_attribute(type_)


def named_op(
    name: str, inputs: Sequence[SSAValue], output: SSAValue, **steps: Sequence[int]
) -> NamedOp:
    """`steps` are the `strides` and `dilations` of a window."""
    settings: dict[str, Attribute] = {
        key: DenseIntOrFPElementsAttr.from_list(TensorType(i64, [len(values)]), values)
        for key, values in steps.items()
    }
    return named_class(name).of(inputs, output, settings)


def _per_axis(given: DenseIntOrFPElementsAttr | None, count: int) -> list[int]:
    steps = [1] * count if given is None else [int(step) for step in given.get_values()]  # pyright: ignore[reportArgumentType]
    require(len(steps) == count and min(steps, default=1) > 0, f"it needs {count} positive steps")
    return steps


def _window_loops(name: str) -> tuple[str, str]:
    """The loops and the combining function that the name of a convolution or pool spells."""
    *_, image, last = name.removesuffix("_q").removesuffix("_unsigned").split("_")
    if image == "conv":
        image = last = "dhw"[-int(last[0]) :]
    taps = str.maketrans("dhw", "DHW")
    if name.startswith("pooling"):
        window = image.strip("nc").translate(taps)
        function = "add" if last == "sum" else name.split("_", 2)[2]
        return f"{image},{window},{image}", function
    result = image.replace("c", "f") if "f" in last else image + "m" * ("m" in last)
    return f"{image},{last.translate(taps)},{result}", "add"


@cache
def named_class(name: str) -> type[NamedOp]:
    """Defined on first use, since most compiles need none of them."""
    if name in _PRODUCTS:
        loops, function = _PRODUCTS[name], "add"
    else:
        loops, function = _window_loops(name) if name in _WINDOWS.split() else (None, name)
    members = {"name": f"linalg.{name}", "LOOPS": loops, "FUNCTION": function}
    members |= {
        "__module__": __name__,
        "__annotations__": {"LOOPS": ClassVar, "FUNCTION": ClassVar},
    }
    return irdl_op_definition(type(name, (NamedOp,), members))
