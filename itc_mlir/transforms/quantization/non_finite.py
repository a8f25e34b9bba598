"""Carries NaN around the integer layers, which cannot hold it.

    %y = dequantize(quantize(%x)) ...
    %sum = reduce sum %x
    %y - (%sum - %sum)

The last term is zero, or NaN for each sample of `%x` that is not finite. A model has many quantize
ops, so only the few tensors where such values can first appear are summed. They are called sources.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, FLOATS, HALVES, DType, dtype_of, shape_of
from itc_mlir.support.sizes import Dim
from itc_mlir.transforms.driver import insert_before
from itc_mlir.transforms.independence import Runs, common_runs, own_runs, runs_after
from itc_mlir.transforms.quantization.annotation import TENSOR_NAME, op_after
from itc_mlir.transforms.values import broadcast, made_by, readers, reshaped

_Sources = dict[SSAValue, Runs]

_NEVER_FINITE_AGAIN = (
    itc.AddOp
    | itc.SubOp
    | itc.MulOp
    | itc.NegOp
    | itc.AbsOp
    | itc.CastOp
    | itc.GeluOp
    | itc.SiluOp
    | itc.DequantizeOp
    | itc.ReshapeOp
    | itc.TransposeOp
    | itc.BroadcastOp
    | itc.ConcatOp
    | itc.WeightedOp
    | itc.MatmulOp
    | itc.RowNormOp
    | itc.RotaryOp
    | itc.BatchNormOp
    | itc.AvgPoolOp
    | itc.AdaptiveAvgPoolOp
)
_PARTIAL = itc.LogOp | itc.Log1pOp | itc.SqrtOp | itc.RsqrtOp | itc.PowOp | itc.DivOp | itc.RemOp
"""These make NaN or an infinity of some finite operands."""


@dataclass(frozen=True)
class PropagateNan(ModulePass):
    """Make a sample's results NaN if a NaN or an infinity in it meets a static range.

    Such a value would otherwise be rounded to an ordinary integer. The pass sums each tensor that
    may bring one, and marks the results of the last quantized layers. Where it cannot show that
    samples are independent, it marks them all. It applies to the ranges that `quantize` chose,
    and leaves other quantize ops the meaning that they have in ONNX.
    """

    name = "propagate-nan"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, FuncOp) and any(map(_is_static_range, function.walk())):
                _Propagation(function.body.block).run()


class _Propagation:
    def __init__(self, block: Block) -> None:
        self._block = block
        self._held: dict[SSAValue, _Sources] = {
            x: {x: own_runs(x)} for x in block.args if _is_float(x) and not _is_cache(x)
        }
        """For each value, the sources whose NaNs it still holds."""
        self._lost = dict[SSAValue, _Sources]()
        """For each value, the sources whose NaNs a quantize op has taken out of it."""
        self._restored = dict[SSAValue, SSAValue]()

    def run(self) -> None:
        early = _up_to_last_layers(self._block)
        for op in list(self._block.ops):
            if op not in early:
                self._restore_operands(op)
            for result in op.results:
                self._follow(op, result)

    def _follow(self, op: Operation, result: SSAValue) -> None:
        operands = itc.inputs_of(op) if op.regions else op.operands
        held, lost = (
            _merged(
                (source, runs_after(op, operand, result, runs))
                for operand in operands
                for source, runs in table.get(operand, {}).items()
            )
            for table in (self._held, self._lost)
        )
        # A source that will be marked anyway need not be followed on a float path as well.
        rounds = any(map(_is_static_range, op.walk()))
        lost = _merged([*lost.items(), *(x for x in held.items() if rounds or x[0] in lost)])
        held = {source: runs for source, runs in held.items() if source not in lost}
        self._lost[result] = lost
        if _is_float(result):
            is_source = _may_create(op) or (held and not _never_finite_again(op))
            self._held[result] = {result: own_runs(result)} if is_source else held

    def _restore_operands(self, op: Operation) -> None:
        """Only floats can be marked, so other values pass their sources on."""
        for position, value in enumerate(op.operands):
            # Marking a whole cache would copy it.
            if self._lost.get(value) and _is_float(value) and not made_by(value, itc.UpdateCacheOp):
                if value not in self._restored:
                    self._restored[value] = _marked(value, self._lost[value], op)
                op.operands[position] = self._restored[value]


def _is_static_range(op: Operation) -> bool:
    is_ours = isinstance(op, itc.QuantizeOp) and TENSOR_NAME in op.attributes
    return is_ours and itc.constant_value(op.operands[1]) is not None


def _is_float(value: SSAValue) -> bool:
    return isinstance(value.type, TensorType) and dtype_of(value) in FLOATS


def _is_cache(value: SSAValue) -> bool:
    """It holds the model's own earlier results, and slots that nothing has written yet."""
    return any(
        isinstance(op, itc.UpdateCacheOp) and op.operands[0] is value for op in readers(value)
    )


def _may_create(op: Operation) -> bool:
    is_scaling = isinstance(op, itc.DivOp) and itc.constant_value(op.rhs) is not None
    return isinstance(op, _PARTIAL) and not is_scaling


def _never_finite_again(op: Operation) -> bool:
    """Whether summing its operands tells as much as summing its result, which could not fuse."""
    match op:
        case itc.DivOp():
            return not _may_create(op)
        case itc.PadOp():
            return True
        case itc.ReluOp():
            # Weights of both signs make both infinities of either.
            return made_by(op.input, itc.WeightedOp) is not None
        case itc.MaxPoolOp():
            return made_by(op.input, itc.ReluOp) is not None
        case _:
            return isinstance(op, _NEVER_FINITE_AGAIN)


def _up_to_last_layers(block: Block) -> set[Operation]:
    """The quantized layers, and the ops that lead to one."""
    early, needed = set[Operation](), set[SSAValue]()
    for op in reversed(block.ops):
        layers = (inner for inner in op.walk() if isinstance(inner, itc.WeightedOp))
        is_quantized = any(made_by(layer.input, itc.DequantizeOp) for layer in layers)
        if is_quantized or not needed.isdisjoint(op.results):
            early.add(op)
            needed.update(itc.inputs_of(op) if op.regions else op.operands)
    return early


def _merged(paths: Iterable[tuple[SSAValue, Runs]]) -> _Sources:
    merged: _Sources = {}
    for source, runs in paths:
        merged[source] = common_runs(merged.get(source, runs), runs)
    return merged


def _marked(value: SSAValue, sources: _Sources, reader: Operation) -> SSAValue:
    marked = _computable(value)
    for source, runs in sources.items():
        marked = itc.SubOp(marked, _cast(_marks(source, runs, value), dtype_of(marked))).result
    marked = _cast(marked, dtype_of(value))
    _place(marked, reader, value)
    return marked


def _marks(source: SSAValue, runs: Runs, value: SSAValue) -> SSAValue:
    """Zeros and NaNs that broadcast to the value. Each of its axes serves one of the source's."""
    shape, places = shape_of(value), dict[int, tuple[int, Dim]]()
    for origin, run in runs.items():
        if place := run.place_in(shape):
            places.setdefault(place[0], (origin, place[1]))
    kept = [places[axis][0] for axis in sorted(places)]
    summed = [axis for axis in range(len(shape_of(source))) if axis not in kept]
    marks = _zero_or_nan(source, summed)
    if kept != sorted(kept):
        marks = itc.TransposeOp(marks, [*kept, *summed]).result
    single, spread = list[Dim](), list[Dim]()
    for axis, (origin, within) in sorted(places.items()):
        extent = runs[origin].extent
        single += 1, extent, 1
        spread += within, extent, shape[axis] // (within * extent)
    if single != spread:
        marks = broadcast(reshaped(marks, single), spread)
    return reshaped(marks, [n if axis in places else 1 for axis, n in enumerate(shape)])


def _zero_or_nan(source: SSAValue, axes: list[int]) -> SSAValue:
    """It is placed beside the source, so that one of the two readers finds that in the cache."""
    sums, shape = _computable(source), shape_of(source)
    axes = [axis for axis in axes if shape[axis] != 1]
    # An image's rows are summed first, which threads can share as they do in a convolution.
    rows = axes[-2:-1]
    for stage in [axis for axis in axes if axis not in rows], rows:
        sums = itc.ReduceOp("sum", sums, stage).result if stage else sums
    marks = itc.SubOp(sums, sums).result
    _place(marks, op_after(source), source)
    return marks


def _place(value: SSAValue, anchor: Operation, subject: SSAValue) -> None:
    """The new ops are known by the op that gives the subject, or else by one that reads it."""
    placed = (op for op in readers(subject) if op.parent)
    origin = subject.owner if isinstance(subject.owner, Operation) else next(placed, anchor)
    for op in insert_before(anchor, value):
        op.location = origin.location


def _computable(value: SSAValue) -> SSAValue:
    return _cast(value, F32) if dtype_of(value) in HALVES else value


def _cast(value: SSAValue, dtype: DType) -> SSAValue:
    return value if dtype_of(value) == dtype else itc.CastOp(value, dtype).result
