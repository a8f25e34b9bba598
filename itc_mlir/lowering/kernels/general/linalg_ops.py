"""Kernels and views for the linalg and tensor ops that `convert-itc-to-linalg` emits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatch
from math import prod
from operator import mul, neg
from typing import Any

import numpy as np
from xdsl.dialects import arith, scf, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseArrayBase,
    FloatAttr,
    IntegerAttr,
    TensorType,
    UnrealizedConversionCastOp,
)
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineMap

from itc_mlir.dialects import itc
from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.structured import StructuredOp, loop_extents, reduced_loops
from itc_mlir.dialects.structured.nests import linear_terms
from itc_mlir.dialects.types import BOOL, SIGNED, Shape, dtype_of, shape_of
from itc_mlir.dialects.upstream import DIVISIONS
from itc_mlir.dialects.varying import UNEQUAL_SIZES
from itc_mlir.lowering.kernels.builder import View
from itc_mlir.lowering.kernels.general.copies import copy, reshaped, reshaped_in_any_layout
from itc_mlir.lowering.kernels.general.coverage import (
    is_scalar_loop,
    is_scalar_op,
    why_not_vectorized,
)
from itc_mlir.lowering.kernels.general.loop_nest import LoopNest, run_nest
from itc_mlir.lowering.kernels.general.reduction import Combiner
from itc_mlir.lowering.kernels.general.scalar_code import LinalgBody, run_sequentially
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.support.errors import FormatError, UnsupportedError
from itc_mlir.support.sizes import Dim

_MAY_FAIL = DIVISIONS | tensor.ExtractOp | tensor.InsertOp
_COMBINER_KINDS: dict[type[Operation], str] = {
    **dict.fromkeys((arith.AddfOp, arith.AddiOp), "sum"),
    **dict.fromkeys((arith.MulfOp, arith.MuliOp), "prod"),
    **dict.fromkeys((arith.MaximumfOp, arith.MaxSIOp, arith.MaxUIOp), "max"),
    **dict.fromkeys((arith.MinimumfOp, arith.MinSIOp, arith.MinUIOp), "min"),
}


@singledispatch
def lower_general(op: Operation, planner: KernelPlanner) -> None:
    if not is_scalar_op(op):
        raise UnsupportedError(f"{describe(op)} has no native code, unless raise-linalg runs first")
    _run_alone(op, planner, [], [planner.allocate(result) for result in op.results])


@lower_general.register
def _constant(
    op: arith.ConstantOp | itc.ConstantOp | itc.ParameterOp | itc.ExtentOp, planner: KernelPlanner
) -> None:
    """Whatever reads a constant looks it up."""


@lower_general.register
def _empty(op: tensor.EmptyOp, planner: KernelPlanner) -> None:
    planner.allocate(op.tensor)


@lower_general.register
def _fill(op: linalg.FillOp, planner: KernelPlanner) -> None:
    (result,) = op.results
    planner.alias(result, operand_view(op.inputs[0], planner).broadcast_to(shape_of(result)))


@lower_general.register
def _cast(op: UnrealizedConversionCastOp, planner: KernelPlanner) -> None:
    planner.alias(
        op.results[0], replace(operand_view(op.inputs[0], planner), dtype=dtype_of(op.results[0]))
    )


@lower_general.register
def _reshape(
    op: itc.ReshapeOp | tensor.CollapseShapeOp | tensor.ExpandShapeOp | tensor.ReshapeOp,
    planner: KernelPlanner,
) -> None:
    source, result = planner.view(op.operands[0]), op.results[0]
    if source.size != prod(shape := shape_of(result)):
        source = _respelled(op, planner, reshaped(planner, source, [source.size]), (prod(shape),))
    planner.alias(result, reshaped_in_any_layout(planner, source, shape_of(result)))


@lower_general.register
def _view(op: itc.TransposeOp | itc.BroadcastOp | itc.SliceOp, planner: KernelPlanner) -> None:
    view = planner.view(op.input).after(op)
    assert view is not None
    planner.alias(op.result, view)


@lower_general.register
def _extract_slice(op: tensor.ExtractSliceOp, planner: KernelPlanner) -> None:
    part = _sliced(op, planner, planner.view(op.source))
    planner.alias(op.result, reshaped(planner, part, shape_of(op.result)))


@lower_general.register
def _extract(op: tensor.ExtractOp, planner: KernelPlanner) -> None:
    if op.indices:
        _run_alone(op, planner, [], [planner.allocate(op.result)])
    else:
        planner.alias(op.result, planner.view(op.tensor))


@lower_general.register
def _insert(op: tensor.InsertOp, planner: KernelPlanner) -> None:
    _run_alone(op, planner, [_updatable(op.dest, op.result, planner)], [])


@lower_general.register
def _from_elements(op: tensor.FromElementsOp, planner: KernelPlanner) -> None:
    flat = planner.allocate(op.result).in_shape(len(op.elements))
    for position, element in enumerate(op.elements):
        copy(planner, operand_view(element, planner), flat[position])


@lower_general.register
def _concat(op: tensor.ConcatOp, planner: KernelPlanner) -> None:
    whole, axis, start = planner.allocate(op.result), op.dim.value.data, 0
    for part in map(planner.view, op.inputs):
        copy(planner, part, whole.narrowed(axis, start, part.shape[axis]))
        start += part.shape[axis]


@lower_general.register
def _respell(op: tensor.CastOp, planner: KernelPlanner) -> None:
    planner.alias(op.dest, _respelled(op, planner, planner.view(op.source), shape_of(op.dest)))


def _respelled(op: Operation, planner: KernelPlanner, view: View, shape: Shape) -> View:
    """The view under a shape that the run finds to be equal."""
    gaps = [a - b for a, b in zip(view.shape, shape, strict=True)]
    planner.check([*gaps, *map(neg, gaps)], f"{describe(op)}: {UNEQUAL_SIZES}")
    return replace(view, shape=shape)


@lower_general.register
def _insert_slice(op: tensor.InsertSliceOp, planner: KernelPlanner) -> None:
    source = planner.view(op.source)
    part = _sliced(op, planner, _updatable(op.dest, op.result, planner))
    copy(planner, reshaped(planner, source, part.shape), part)


@lower_general.register
def _pad(op: tensor.PadOp, planner: KernelPlanner) -> None:
    terminator, *computation = reversed(op.region.block.ops)
    fill, source = terminator.operands[0], planner.view(op.source)
    if computation or fill.owner is op.region.block:
        raise UnsupportedError(f"{describe(op)} must pad with one value")
    start, after = _sizes(op, op.static_low, op.low), _sizes(op, op.static_high, op.high)
    if not planner.require([*start, *after]):
        raise FormatError(f"{describe(op)} has a negative width")
    if shape_of(op.result) != tuple(map(sum, zip(start, source.shape, after, strict=True))):
        raise FormatError(f"{describe(op)}: its widths do not give its result's shape")
    whole = planner.allocate(op.result)
    copy(planner, operand_view(fill, planner).broadcast_to(whole.shape), whole)
    copy(planner, source, whole.sliced(start, source.shape, [1] * len(start)))


@lower_general.register
def _sequential(op: scf.ForOp, planner: KernelPlanner) -> None:
    if op in planner.foreign and not is_scalar_loop(op):
        raise UnsupportedError(
            f"{describe(op)} is no loop over elements; run legalize-linalg first"
        )
    pairs = [*zip(op.iter_args, op.results, strict=True)]
    updated = [_updatable(x, y, planner) for x, y in pairs if isinstance(y.type, TensorType)]
    scalars = [planner.allocate(y) for _, y in pairs if not isinstance(y.type, TensorType)]
    _run_alone(op, planner, updated, scalars)


def _run_alone(
    op: Operation, planner: KernelPlanner, updated: list[View], scalars: list[View]
) -> None:
    """On one thread. It writes its tensors into `updated`, and its scalars into `scalars`."""
    taken = [x for x in op.operands if isinstance(x.type, TensorType)] if updated else []
    read = (x for x in itc.inputs_of(op) if x not in taken or _is_read_inside(op, x))
    outside = {x: _outside(x, planner) for x in read}
    code = outside, op, updated, scalars, _checks(op, planner)
    planner.launch("sequential", (1,), run_sequentially, *code, serves_empty=True)
    if code[-1]:
        planner.stop_if_failed()


def _is_read_inside(op: Operation, value: SSAValue) -> bool:
    return any(use.operation is not op and op.is_ancestor(use.operation) for use in value.uses)


def _checks(op: Operation, planner: KernelPlanner) -> str | None:
    """The place to name if an index or a divisor is bad. ITC's own lowering has made its checks."""
    needs_them = op in planner.foreign and any(isinstance(x, _MAY_FAIL) for x in op.walk())
    return describe(op) if needs_them else None


@lower_general.register
def _generic(op: StructuredOp, planner: KernelPlanner) -> None:
    if reason := why_not_vectorized(op):
        raise UnsupportedError(f"{describe(op)}: {reason}; run legalize-linalg first")
    maps = [attribute.data for attribute in op.get_indexing_maps()]
    extents, block, count = loop_extents(op), op.body.block, len(op.inputs)

    def over_loops(views: list[View], maps: list[AffineMap]) -> list[View]:
        return [
            _over_loops(op, planner, view, map_, extents)
            for view, map_ in zip(views, maps, strict=True)
        ]

    read = (value for inner in block.ops for value in itc.inputs_of(inner))
    outside = {x: _outside(x, planner) for x in read if not op.is_ancestor(x.owner)}
    reductions = reduced_loops(op) if op.outputs else ()
    reads_outputs = reductions or any(argument.first_use for argument in block.args[count:])
    initial = [planner.view(output) for output in op.outputs]
    outputs = [planner.allocate(result) for result in op.results]
    if 0 in extents:
        for result, view in zip(op.results, initial, strict=True):
            planner.alias(result, view)
    place = _checks(op, planner)
    nest = LoopNest(
        inputs=over_loops([operand_view(value, planner) for value in op.inputs], maps[:count]),
        # A nest that only checks its inputs still needs an output to take its order from.
        outputs=over_loops(outputs, maps[count:]) or [View.allocate(extents, BOOL)],
        body=LinalgBody(outside, block, extents if place else (), place),
        initial=over_loops(initial, maps[count:]) if reads_outputs else (),
        reductions=frozenset(reductions),
        observed=frozenset(x.dim.value.data for x in op.walk() if isinstance(x, linalg.IndexOp)),
        combiner=_combiner(op),
        cost=len(block.ops),
    )
    run_nest(planner, "reduce" if reductions else "map", nest)


def _outside(value: SSAValue, planner: KernelPlanner) -> View | Dim:
    return (
        value.owner.dim if isinstance(value.owner, itc.ExtentOp) else operand_view(value, planner)
    )


def operand_view(value: SSAValue, planner: KernelPlanner) -> View:
    match value.owner:
        case arith.ConstantOp(value=IntegerAttr() | FloatAttr() as number):
            return View.constant(np.asarray(number.value.data).astype(dtype_of(value)))
        case itc.ExtentOp() as op:
            _run_alone(op, planner, [], [size := View.allocate((), dtype_of(value))])
            return size
    return planner.view(value)


def _updatable(value: SSAValue, result: SSAValue, planner: KernelPlanner) -> View:
    """Memory for `result` that starts as `value`: its own if nothing else reads it, else a copy."""
    view = planner.view(value)
    if value.has_one_use() and planner.may_overwrite(value):
        return planner.own(result, view)
    return copy(planner, view, planner.allocate(result, itc.layout_of(value)))


def _sliced(
    op: tensor.ExtractSliceOp | tensor.InsertSliceOp, planner: KernelPlanner, whole: View
) -> View:
    start, shape = _sizes(op, op.static_offsets, op.offsets), _sizes(op, op.static_sizes, op.sizes)
    step = _sizes(op, op.static_strides, op.strides)
    for first, count, by, extent in zip(start, shape, step, whole.shape, strict=True):
        last = first + (count - 1) * by
        low, high = (first, last) if by > 0 else (last, first)
        if count and not planner.require([low, extent - 1 - high]):
            raise FormatError(f"{describe(op)} reaches outside its tensor")
    return whole.sliced(start, shape, step)


def _sizes(op: Operation, static: DenseArrayBase[Any], dynamic: Sequence[SSAValue]) -> list[Dim]:
    sizes = [x.owner.dim for x in dynamic if isinstance(x.owner, itc.ExtentOp)]
    if len(sizes) < len(dynamic):
        raise UnsupportedError(f"{describe(op)} must be static, or take itc.extent")
    return [sizes.pop(0) if n == DYNAMIC_INDEX else n for n in static.get_values()]


def _over_loops(
    op: Operation, planner: KernelPlanner, view: View, map_: AffineMap, extents: Shape
) -> View:
    """The view with one axis for each loop, read through a linear indexing map."""
    rows = linear_terms(map_) or []
    for (first, row), extent in zip(rows, view.shape, strict=True):
        reaches = [(step, step * (count - 1)) for step, count in zip(row, extents, strict=True)]
        low = first + sum(reach for step, reach in reaches if step < 0)
        high = first + sum(reach for step, reach in reaches if step > 0)
        if 0 not in extents and not planner.require([low, extent - 1 - high]):
            raise FormatError(f"{describe(op)}: the indexing map {map_} reaches outside its tensor")
    steps = ([row[loop] for _, row in rows] for loop in range(len(extents)))
    strides = tuple(sum(map(mul, column, view.strides)) for column in steps)
    return replace(view[tuple(first for first, _ in rows)], shape=extents, strides=strides)


def _combiner(op: StructuredOp) -> Combiner | None:
    """Recognize a body of the form `yield combine(total, anything that does not read total)`."""
    terminator = op.body.block.last_op
    if (
        len(op.outputs) != 1
        or not terminator
        or not (total := op.body.block.args[-1]).has_one_use()
    ):
        return None
    step = terminator.operands[0].owner
    if not isinstance(step, Operation) or type(step) not in _COMBINER_KINDS:
        return None
    if (dtype := dtype_of(total)) == BOOL and not isinstance(step, arith.MaxUIOp | arith.MinUIOp):
        return None
    if isinstance(step, arith.MaxUIOp | arith.MinUIOp) and dtype in SIGNED:
        dtype = np.dtype(f"u{dtype.itemsize}")
    return Combiner(_COMBINER_KINDS[type(step)], dtype) if total in step.operands else None
