"""Kernels and views for the linalg and tensor ops that `convert-itc-to-linalg` emits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatch
from operator import mul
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
from itc_mlir.lowering.kernels.builder import View
from itc_mlir.lowering.kernels.general.copies import copy, reshaped, reshaped_in_any_layout
from itc_mlir.lowering.kernels.general.loop_nest import LoopNest, run_nest
from itc_mlir.lowering.kernels.general.reduction import Combiner
from itc_mlir.lowering.kernels.general.scalar_code import LinalgBody, run_sequentially
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.support.errors import FormatError, UnsupportedError
from itc_mlir.support.sizes import Dim

_COMBINER_KINDS: dict[type[Operation], str] = {
    **dict.fromkeys((arith.AddfOp, arith.AddiOp), "sum"),
    **dict.fromkeys((arith.MulfOp, arith.MuliOp), "prod"),
    **dict.fromkeys((arith.MaximumfOp, arith.MaxSIOp, arith.MaxUIOp), "max"),
    **dict.fromkeys((arith.MinimumfOp, arith.MinSIOp, arith.MinUIOp), "min"),
}


@singledispatch
def lower_general(op: Operation, planner: KernelPlanner) -> None:
    raise UnsupportedError(f"{describe(op)} has no native code")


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
    planner.alias(op.results[0], replace(planner.view(op.inputs[0]), dtype=dtype_of(op.results[0])))


@lower_general.register
def _reshape(
    op: itc.ReshapeOp | tensor.CollapseShapeOp | tensor.ExpandShapeOp, planner: KernelPlanner
) -> None:
    source, result = planner.view(op.operands[0]), op.results[0]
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
        raise UnsupportedError(f"{describe(op)} has no native code in this place")
    planner.alias(op.result, planner.view(op.tensor))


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
    updated = {
        initial: _updatable(initial, result, planner)
        for initial, result in zip(op.iter_args, op.results, strict=True)
        if isinstance(initial.type, TensorType)
    }
    outside = {x: updated.get(x) or _outside(x, planner) for x in itc.inputs_of(op)}
    planner.launch("sequential", (1,), run_sequentially, outside, op, serves_empty=True)


@lower_general.register
def _generic(op: StructuredOp, planner: KernelPlanner) -> None:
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
    nest = LoopNest(
        inputs=over_loops([operand_view(value, planner) for value in op.inputs], maps[:count]),
        # A nest that only checks its inputs still needs an output to take its order from.
        outputs=over_loops(outputs, maps[count:]) or [View.allocate(extents, BOOL)],
        body=LinalgBody(outside, block),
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
    if (rows := linear_terms(map_)) is None:
        raise UnsupportedError(f"{describe(op)}: the indexing map {map_} is not linear")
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
    dtype = dtype_of(total)
    if isinstance(step, arith.MaxUIOp | arith.MinUIOp) and dtype in SIGNED:
        dtype = np.dtype(f"u{dtype.itemsize}")
    return Combiner(_COMBINER_KINDS[type(step)], dtype) if total in step.operands else None
