"""Integers of odd widths, held in the next of 8, 16, 32 and 64 bits, with their sign extended."""

import numpy as np
from xdsl.dialects import arith, math
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    IntegerAttr,
    IntegerType,
    Signedness,
    TensorType,
    i8,
)
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import FillOp, GenericOp
from xdsl.ir import Attribute, Operation, SSAValue, Use
from xdsl.rewriter import InsertPoint

from itc_mlir.dialects import itc
from itc_mlir.dialects.itc.constants import dense_attribute
from itc_mlir.dialects.module import ELEMENT_TYPE, note_on
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.structured import StructuredOp
from itc_mlir.dialects.types import I4, I8, dtype_of, element_of, shape_of
from itc_mlir.dialects.upstream import IndexCastUIOp, is_scalar_math
from itc_mlir.dialects.varying import defined_by
from itc_mlir.importers.linalg.legalizing.editing import (
    before,
    code_at,
    input_rows,
    replace,
    retype,
    with_operands,
)
from itc_mlir.support.errors import FormatError, UnsupportedError

_WIDTHS = (1, 8, 16, 32, 64)
_READS_UNSIGNED = (
    *(arith.CeilDivUIOp, arith.DivUIOp, arith.RemUIOp, arith.ShRUIOp, arith.ExtUIOp),
    *(arith.UIToFPOp, IndexCastUIOp, math.CtPopOp),
)
"""Unsigned comparisons are not among them, since extending the sign keeps that order too."""
_COUNTS_BITS = (arith.BitcastOp, math.CountLeadingZerosOp, math.CountTrailingZerosOp)


def widen_integers(function: FuncOp) -> None:
    # A 4-bit value that is only made, returned, or read by `itc` ops stays as it is.
    widths_used = (
        (_odd_width(x), op.dialect_name() not in ("itc", "func") and bool(op.operands))
        for op in function.walk()
        for x in (*op.operands, *defined_by(op))
    )
    if not any(width and (computes or width != 4) for width, computes in widths_used):
        return
    for op in [*function.walk()]:
        is_odd = any(map(_odd_width, op.operands)) and not isinstance(op, GenericOp | FillOp)
        if is_odd and isinstance(op, StructuredOp):
            with_operands(op, op.inputs, input_rows(op))
    _note_signature(function)
    ops = [*function.walk()]
    widths = {x: width for op in ops for x in defined_by(op) if (width := _odd_width(x))}
    read = {op: [widths.get(x) for x in op.operands] for op in ops}
    for op in ops:
        for value in filter(widths.__contains__, defined_by(op)):
            _widen(op, value, widths[value])
    for op in filter(is_scalar_math, ops):
        _emulate(op, read[op], [widths.get(x) for x in op.results])
    function.update_function_type()


def _odd_width(value: SSAValue | Attribute) -> int | None:
    element = element_of(value)
    is_odd = isinstance(element, IntegerType) and element.bitwidth not in _WIDTHS
    return element.bitwidth if is_odd else None  # pyright: ignore[reportAttributeAccessIssue]


def _note_signature(function: FuncOp) -> None:
    """NumPy has arrays of `i4`, and of no other odd width."""
    signature = function.function_type
    for type_ in (*signature.inputs, *signature.outputs):
        if _odd_width(type_) not in (None, 4):
            raise UnsupportedError(f"{describe(function)}: no array can hold the type {type_}")
    function.arg_attrs, function.res_attrs = (
        note_on(notes, ELEMENT_TYPE, [element_of(t) if _odd_width(t) else None for t in types])
        for notes, types in (
            (function.arg_attrs, signature.inputs),
            (function.res_attrs, signature.outputs),
        )
    )


def _widen(op: Operation, value: SSAValue, width: int) -> None:
    """`itc` ops keep their `i4`, behind casts."""
    if element_of(value).signedness.data != Signedness.SIGNLESS:  # pyright: ignore[reportAttributeAccessIssue]
        raise UnsupportedError(f"{describe(op)}: the type {value.type} is not supported")
    type_ = wide = IntegerType(next(bits for bits in _WIDTHS if bits > width))
    if isinstance(value.type, TensorType):
        type_ = TensorType(wide, value.type.shape, value.type.encoding)
    if isinstance(op, itc.ItcOp):
        with code_at(InsertPoint.after(op), op) as code:
            value.replace_uses_with_if(code.add(itc.CastOp(value, I8)), _is_upstream)
        return
    retype(value, type_)
    if isinstance(op, arith.ConstantOp):
        op.properties["value"] = _widened_constant(op, width)
    for use in [use for use in value.uses if not _is_upstream(use) and wide == i8]:
        with before(use.operation) as code:
            use.operation.operands[use.index] = code.add(itc.CastOp(value, I4))


def _is_upstream(use: Use) -> bool:
    return use.operation.dialect_name() != "itc"


def _widened_constant(op: arith.ConstantOp, width: int) -> Attribute:
    dtype, held, shape = dtype_of(op.result), op.value, shape_of(op.result)
    spare = 8 * dtype.itemsize - width
    if isinstance(held, IntegerAttr):
        number = np.array(held.value.data).astype(dtype) << spare >> spare
        return IntegerAttr(int(number), op.result.type)  # pyright: ignore[reportCallIssue, reportArgumentType]
    assert isinstance(held, DenseIntOrFPElementsAttr)
    if len(held.data.data) != np.prod(shape) * dtype.itemsize:
        raise FormatError(f"{describe(op)}: write its elements as numbers, and not in hexadecimal")
    return dense_attribute((np.frombuffer(held.data.data, dtype) << spare >> spare).reshape(shape))


def _emulate(op: Operation, read: list[int | None], written: list[int | None]) -> None:
    if not any(read + written):
        return
    if isinstance(op, _COUNTS_BITS) or len(op.results) > 1:
        raise UnsupportedError(f"{describe(op)} is not supported on integers of odd widths")
    with before(op) as code:
        for position, width in enumerate(read if isinstance(op, _READS_UNSIGNED) else ()):
            if width:
                op.operands[position] = (code.wrap(op.operands[position]) & (1 << width) - 1).ssa
        is_cast = isinstance(op, arith.ExtSIOp | arith.ExtUIOp | arith.TruncIOp)
        is_void = is_cast and op.operand_types == op.result_types
        result = op.operands[0] if is_void else code.add(op.clone())
        if width := written[0]:
            spare = 8 * dtype_of(result).itemsize - width
            result = (code.wrap(result) << spare >> spare).ssa
    replace(op, result)
