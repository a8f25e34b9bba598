"""The scalar functions and conversions from which the bodies of named ops are made."""

from abc import ABC

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IndexType, i1
from xdsl.ir import Attribute, Block, Data, Operation, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from itc_mlir.dialects.itc.base import require
from itc_mlir.dialects.upstream import IndexCastUIOp

_Kind = type[Operation] | None
FUNCTIONS: dict[str, tuple[_Kind, _Kind]] = {
    "add": (arith.AddfOp, arith.AddiOp),
    "sub": (arith.SubfOp, arith.SubiOp),
    "mul": (arith.MulfOp, arith.MuliOp),
    "div": (arith.DivfOp, arith.DivSIOp),
    "div_unsigned": (None, arith.DivUIOp),
    **dict.fromkeys(("max", "max_signed"), (arith.MaximumfOp, arith.MaxSIOp)),
    **dict.fromkeys(("min", "min_signed"), (arith.MinimumfOp, arith.MinSIOp)),
    "max_unsigned": (arith.MaximumfOp, arith.MaxUIOp),
    "min_unsigned": (arith.MinimumfOp, arith.MinUIOp),
    "select": (arith.SelectOp, arith.SelectOp),
    "negf": (arith.NegfOp, None),
    "reciprocal": (arith.DivfOp, None),
    "square": (arith.MulfOp, None),
    "abs": (math.AbsFOp, None),
    "ceil": (math.CeilOp, None),
    "erf": (math.ErfOp, None),
    "exp": (math.ExpOp, None),
    "floor": (math.FloorOp, None),
    "log": (math.LogOp, None),
    "powf": (math.PowFOp, None),
    "round": (math.RoundOp, None),
    "rsqrt": (math.RsqrtOp, None),
    "sqrt": (math.SqrtOp, None),
    "tanh": (math.TanhOp, None),
}
"""The scalar op for floats, and the one for integers."""
_ON_BITS = {"add": arith.OrIOp, "mul": arith.AndIOp}


class _KeywordAttr(Data[str], ABC):
    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        with parser.in_angle_brackets():
            return parser.parse_identifier()

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@irdl_attr_definition
class ElementwiseKindAttr(_KeywordAttr):
    name = "linalg.elementwise_kind"


@irdl_attr_definition
class TypeFnAttr(_KeywordAttr):
    name = "linalg.type_fn"

    def verify(self) -> None:
        require(self.data in ("cast_signed", "cast_unsigned"), f"{self.data} is no cast")


def applied(block: Block, function: str, *operands: SSAValue) -> SSAValue:
    type_ = operands[-1].type
    is_float = isinstance(type_, AnyFloat)
    kind = FUNCTIONS[function][not is_float]
    require(kind, f"linalg.{function} takes {'integers' if is_float else 'floats'}")
    if function == "square":
        operands *= 2
    elif function == "reciprocal" and isinstance(type_, AnyFloat):
        block.add_op(one := arith.ConstantOp(FloatAttr(1.0, type_)))
        operands = one.result, *operands
    return _added(block, _ON_BITS.get(function, kind) if type_ == i1 else kind, type_, *operands)


def converted(block: Block, value: SSAValue, type_: Attribute, is_unsigned: bool) -> SSAValue:
    if value.type == type_:
        return value
    if IndexType() in (value.type, type_):
        return _added(block, (arith.IndexCastOp, IndexCastUIOp)[is_unsigned], type_, value)
    widens = type_.bitwidth > value.type.bitwidth  # pyright: ignore[reportAttributeAccessIssue]
    signed, unsigned = {
        (True, True): [arith.ExtFOp if widens else arith.TruncFOp] * 2,
        (True, False): [arith.FPToSIOp, arith.FPToUIOp],
        (False, True): [arith.SIToFPOp, arith.UIToFPOp],
        (False, False): [arith.ExtSIOp, arith.ExtUIOp] if widens else [arith.TruncIOp] * 2,
    }[isinstance(value.type, AnyFloat), isinstance(type_, AnyFloat)]
    return _added(block, unsigned if is_unsigned else signed, type_, value)


def _added(block: Block, kind: _Kind, type_: Attribute, *operands: SSAValue) -> SSAValue:
    assert kind is not None
    block.add_op(op := kind.create(operands=operands, result_types=[type_]))
    return op.results[0]
