"""Raises a structured op by running its body on whole tensors."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from xdsl.dialects import arith, cf, tensor
from xdsl.dialects.linalg.ops import IndexOp
from xdsl.ir import Operation, SSAValue

from itc_mlir.dialects import itc
from itc_mlir.dialects.structured import StructuredOp, loop_extents, reduced_loops
from itc_mlir.dialects.types import BOOL, Array, dtype_of
from itc_mlir.importers.graph.values import GraphBuilder, Value
from itc_mlir.importers.linalg.labels import Label, Labelled, Loops, Slide, loops_in
from itc_mlir.importers.linalg.products import contraction, pooling
from itc_mlir.importers.linalg.scalars import on_tensors, tensor_of
from itc_mlir.ir.interpreter import evaluate
from itc_mlir.lowering.scalar import identity_of
from itc_mlir.transforms.driver import Declined
from itc_mlir.transforms.values import made_by

_KINDS: dict[type[Operation], str] = {
    **dict.fromkeys((arith.AddfOp, arith.AddiOp), "sum"),
    **dict.fromkeys((arith.MulfOp, arith.MuliOp), "prod"),
    **dict.fromkeys((arith.MaximumfOp, arith.MaxnumfOp, arith.MaxSIOp), "max"),
    **dict.fromkeys((arith.MinimumfOp, arith.MinnumfOp, arith.MinSIOp), "min"),
}
_KINDS_ON_BITS: dict[type[Operation], str] = {
    **dict.fromkeys((arith.OrIOp, arith.MaxUIOp), "max"),
    **dict.fromkeys((arith.AndIOp, arith.MinUIOp), "min"),
}
_DEEPEST_CONSTANT = 12


def raise_nest(op: StructuredOp, builder: GraphBuilder) -> list[Value | None]:
    """A result that nothing reads is None, such as the index beside a maximum."""
    nest = _Nest(op, builder)
    for check in op.body.ops:
        if isinstance(check, cf.AssertOp):
            nest.prove(check)
    *_, terminator = op.body.ops
    totals = op.body.block.args[len(op.inputs) :]
    return [
        nest.result(total, value) if result.first_use else None
        for result, total, value in zip(op.results, totals, terminator.operands, strict=True)
    ]


class _Nest:
    def __init__(self, op: StructuredOp, builder: GraphBuilder) -> None:
        self.op, self.builder, self.block = op, builder, op.body.block
        self.loops = Loops(loop_extents(op), reduced_loops(op))
        self.maps = [attribute.data for attribute in op.get_indexing_maps()]
        self.source = cache(self._source)
        if 0 in self.loops.extents:
            raise Declined("a loop is empty")

    def result(self, total: SSAValue, value: SSAValue) -> Value:
        target, loops = self.source(total), self.loops
        parallel = loops.long({*range(len(loops.extents))} - {*loops.reduced})
        whole = self.op.operands[self.block.args.index(total)]
        if loops.long(target.labels) != parallel or target.value.ssa.type != whole.type:
            raise Declined("its parallel loops are not the axes of its result")
        if not loops.reduced:
            return self._computed(value, target.labels).broadcast(target.value.shape)
        step = value.owner
        kinds = _KINDS_ON_BITS if dtype_of(total) == BOOL else _KINDS
        if not isinstance(step, Operation) or type(step) not in kinds or total not in step.operands:
            raise Declined("its reduction is not a sum, product, maximum or minimum")
        kind, term = kinds[type(step)], step.operands[step.operands[0] is total]
        if {*self._slice(term)} & {*self.block.args[len(self.op.inputs) :]}:
            raise Declined("a term of its reduction depends on a result so far")
        skips_nan = isinstance(step, arith.MaxnumfOp | arith.MinnumfOp)
        start, identity = _uniform(target.value), identity_of(kind, target.value.dtype)
        if skips_nan:
            reduced = self._skipping_nan(kind, self._term(term), start == identity)
        else:
            reduced = self._product(kind, term) or self._reduced(kind, self._term(term))
        result = reduced.arranged(target.labels).broadcast(target.value.shape)
        if start == identity or (skips_nan and start is not None and math.isnan(start)):
            return result
        return on_tensors(step, [result, target.value])

    def prove(self, check: cf.AssertOp) -> None:
        """A check of the weights alone, as torch-mlir puts into batch norm, is made now."""
        is_free = not {*self._slice(check.arg)} & {*self.block.args[len(self.op.inputs) :]}
        holds = _known(self._term(check.arg).value.ssa, _DEEPEST_CONSTANT) if is_free else None
        if holds is None or not holds.all():
            raise Declined("it has a check that must be made at run time")

    def _product(self, kind: str, term: SSAValue) -> Labelled | None:
        product = term.owner
        if kind != "sum" or not isinstance(product, arith.MulfOp | arith.MuliOp):
            return None
        left, right = ({*self._labels(factor)} - {None} for factor in product.operands)
        summed = self.loops.long(self.loops.reduced)
        if left == right or not all(summed <= {*loops_in(side)} for side in (left, right)):
            return None
        order = loops_in(self.source(self.block.args[len(self.op.inputs)]).labels)
        return contraction(self.loops, order, *map(self._term, product.operands))

    def _reduced(self, kind: str, term: Labelled) -> Labelled:
        if any(isinstance(label, Slide) for label in term.labels):
            return pooling(self.loops, kind, term)
        if not self.loops.long(self.loops.reduced) <= {*term.labels}:
            raise Declined("its terms do not vary along every reduction loop")
        axes = [axis for axis, label in enumerate(term.labels) if label in self.loops.reduced]
        return Labelled(term.value.reduce(kind, axes), term.labels)

    def _skipping_nan(self, kind: str, term: Labelled, has_identity: bool) -> Labelled:
        x, is_number = term.value, term.value.eq(term.value)
        numbers = x.where(is_number, identity_of(kind, x.dtype))
        extreme = self._reduced(kind, Labelled(numbers, term.labels))
        if has_identity:
            return extreme
        has_number = self._reduced("max", Labelled(is_number, term.labels)).value
        return Labelled(extreme.value.where(has_number, math.nan), extreme.labels)

    def _term(self, value: SSAValue) -> Labelled:
        """The value at every point of the loops that it depends on."""
        labels = self._labels(value)
        return Labelled(self._computed(value, labels).with_rank(len(labels)), labels)

    def _labels(self, value: SSAValue) -> tuple[Label, ...]:
        """Those of the largest tensor that the value is computed from."""
        read = [self.source(x).labels for x in self._slice(value) if self._is_source(x)]
        widest = max(
            read, key=lambda labels: (len(self.loops.long(labels)), len(labels)), default=()
        )
        if any(not self.loops.long(labels) <= {*widest} for labels in read):
            raise Declined("its terms would take more memory than its operands")
        return widest

    def _computed(self, value: SSAValue, labels: Sequence[Label]) -> Value:
        tensors = dict[SSAValue, Value]()
        for needed in self._slice(value):
            op = needed.owner
            if self._is_source(needed):
                tensors[needed] = self.source(needed).broadcasting_to(labels)
            elif not self._is_computed_here(needed):
                tensors[needed] = tensor_of(self.builder, needed)
            else:
                assert isinstance(op, Operation)
                tensors[needed] = on_tensors(op, [tensors[operand] for operand in op.operands])
        return tensors[value]

    def _slice(self, value: SSAValue) -> list[SSAValue]:
        """The value and all that it is computed from in the body, operands first."""
        needed, computed = {value: None}, list[SSAValue]()
        for result in (result for op in reversed(self.block.ops) for result in op.results):
            if result in needed and self._is_computed_here(result):
                del needed[result]
                needed.update(dict.fromkeys(result.op.operands))
                computed.append(result)
        return [*needed, *reversed(computed)]

    def _is_source(self, value: SSAValue) -> bool:
        return value.owner is self.block or isinstance(value.owner, IndexOp)

    def _is_computed_here(self, value: SSAValue) -> bool:
        op = value.owner
        if not isinstance(op, Operation) or op.parent is not self.block:
            return False
        return bool(op.operands) and not isinstance(op, tensor.ExtractOp)

    def _source(self, value: SSAValue) -> Labelled:
        if isinstance(value.owner, IndexOp):
            loop = value.owner.dim.value.data
            return Labelled(self.builder.arange(self.loops.extents[loop]), (loop,))
        position = self.block.args.index(value)
        operand = tensor_of(self.builder, self.op.operands[position])
        return self.loops.labelled(operand, self.maps[position])


def _uniform(value: Value) -> float | None:
    """The number that fills the tensor, NaN included."""
    repeated = made_by(value.ssa, itc.BroadcastOp)
    array = _known(repeated.input if repeated else value.ssa, 2)
    return array.flat[0].item() if array is not None and len(np.unique(array)) == 1 else None


def _known(value: SSAValue, depth: int) -> Array | None:
    op = value.owner
    if not depth or not isinstance(op, itc.ElementwiseOp | itc.ReshapeOp | itc.BroadcastOp):
        return itc.constant_value(value)
    arrays = [array for x in op.operands if (array := _known(x, depth - 1)) is not None]
    return evaluate(op, arrays)[0] if len(arrays) == len(op.operands) else None
