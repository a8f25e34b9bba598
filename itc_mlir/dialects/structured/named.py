"""The named products, convolutions, pools and elementwise ops, each defined by a row of a table."""

from abc import ABC
from collections.abc import Sequence
from functools import cache
from typing import ClassVar, Self

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import (
    AffineMapAttr,
    AnyFloat,
    ArrayAttr,
    DenseIntOrFPElementsAttr,
    TensorType,
    i1,
    i64,
)
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.linalg.ops import YieldOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineExpr
from xdsl.irdl import AttrSizedOperandSegments, irdl_op_definition, opt_prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from itc_mlir.dialects.itc.base import require
from itc_mlir.dialects.structured.nests import (
    StructuredOp,
    element_of,
    iterators_of,
    maps_of,
    parse_operands,
    print_operands,
    rank_of,
)
from itc_mlir.dialects.types import dtype_of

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
    pooling_ndhwc_sum pooling_ndhwc_max pooling_ndhwc_min
"""
"""These names spell out their layouts."""

_FUNCTIONS: dict[str, tuple[type[Operation], ...]] = {
    "add": (arith.AddfOp, arith.AddiOp),
    "sub": (arith.SubfOp, arith.SubiOp),
    "mul": (arith.MulfOp, arith.MuliOp),
    "div": (arith.DivfOp, arith.DivSIOp),
    "max": (arith.MaximumfOp, arith.MaxSIOp),
    "min": (arith.MinimumfOp, arith.MinSIOp),
    "select": (arith.SelectOp, arith.SelectOp),
    "negf": (arith.NegfOp,),
    "abs": (math.AbsFOp,),
    "ceil": (math.CeilOp,),
    "erf": (math.ErfOp,),
    "exp": (math.ExpOp,),
    "floor": (math.FloorOp,),
    "log": (math.LogOp,),
    "powf": (math.PowFOp,),
    "round": (math.RoundOp,),
    "rsqrt": (math.RsqrtOp,),
    "sqrt": (math.SqrtOp,),
    "tanh": (math.TanhOp,),
}
"""The scalar op for floats, and the one for integers if there is one."""
_ON_BITS = {"add": arith.OrIOp, "mul": arith.AndIOp}

NAMES = (*_PRODUCTS, *_WINDOWS.split(), *_FUNCTIONS, "copy")


class NamedOp(StructuredOp, ABC):
    LOOPS: ClassVar[str | None]
    """As in `_PRODUCTS`, where a capital is a window's loop along its small letter's axis."""
    FUNCTION: ClassVar[str]
    """What combines a term with the result, or for an elementwise op, the inputs."""

    strides = opt_prop_def(DenseIntOrFPElementsAttr)
    dilations = opt_prop_def(DenseIntOrFPElementsAttr)
    indexing_maps = opt_prop_def(ArrayAttr[AffineMapAttr])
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
            regions=[cls._body([*inputs, output])],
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
        rows = ([loops[letter] for letter in row] for row in (other, result))
        return maps_of(len(loops), [windows.get(x, loops[x]) for x in image], *rows)

    def get_iterator_types(self) -> ArrayAttr[IteratorTypeAttr]:
        return iterators_of(self.get_indexing_maps())

    @classmethod
    def _body(cls, operands: Sequence[SSAValue]) -> Region:
        block = Block(arg_types=map(element_of, operands))
        *inputs, total = block.args
        if cls.LOOPS is None and cls.FUNCTION == "copy":
            (result,) = (_converted(block, x, total.type) for x in inputs)
        elif cls.LOOPS is None:
            result = _applied(block, cls.FUNCTION, *inputs)
        else:
            require(len(inputs) == 2, f"{cls.name} takes two inputs")
            term = _converted(block, inputs[0], total.type)
            if not cls.name.startswith("linalg.pooling"):
                term = _applied(block, "mul", term, _converted(block, inputs[1], total.type))
            result = _applied(block, cls.FUNCTION, total, term)
        block.add_op(YieldOp(result))
        return Region(block)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        settings = dict[str, Attribute]()
        if parser.parse_optional_keyword("indexing_maps"):
            parser.parse_punctuation("=")
            settings["indexing_maps"] = parser.parse_attribute()
        settings |= parser.parse_optional_attr_dict()
        inputs, (output, *more) = parse_operands(parser)
        op = cls.of(inputs, output, settings | parser.parse_optional_attr_dict())
        stated = (parser.parse_type(),) if parser.parse_optional_punctuation("->") else ()
        require(not more and stated == op.result_types, "the result must have the type of outs")
        return op

    def print(self, printer: Printer) -> None:
        if self.indexing_maps is not None:
            printer.print_string(" indexing_maps = ")
            printer.print_attribute(self.indexing_maps)
        steps = {key: x for key in ("dilations", "strides") if (x := self.properties.get(key))}
        printer.print_op_attributes(steps | self.attributes)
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


def _applied(block: Block, function: str, *operands: SSAValue) -> SSAValue:
    type_ = operands[-1].type
    kinds = _FUNCTIONS[function][0 if isinstance(type_, AnyFloat) else 1 :]
    require(kinds, f"linalg.{function} takes floats")
    kind = _ON_BITS.get(function, kinds[0]) if type_ == i1 else kinds[0]
    block.add_op(op := kind.create(operands=operands, result_types=[type_]))
    return op.results[0]


def _converted(block: Block, value: SSAValue, type_: Attribute) -> SSAValue:
    """Named ops take their integers as signed."""
    if value.type == type_:
        return value
    widens = value.type == i1 or dtype_of(type_).itemsize > dtype_of(value).itemsize
    kind = {
        (True, True): arith.ExtFOp if widens else arith.TruncFOp,
        (True, False): arith.FPToSIOp,
        (False, True): arith.SIToFPOp,
        (False, False): arith.ExtSIOp if widens else arith.TruncIOp,
    }[isinstance(value.type, AnyFloat), isinstance(type_, AnyFloat)]
    block.add_op(op := kind.create(operands=[value], result_types=[type_]))
    return op.results[0]


def _window_loops(name: str) -> tuple[str, str]:
    """The loops and the combining function that the name of a convolution or pool spells."""
    *_, image, last = name.split("_")
    if image == "conv":
        image = last = "dhw"[-int(last[0]) :]
    taps = str.maketrans("dhw", "DHW")
    if name.startswith("pooling"):
        window = image.strip("nc").translate(taps)
        return f"{image},{window},{image}", "add" if last == "sum" else last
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
