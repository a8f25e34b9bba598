"""Layer norm, RMS norm and softmax: a few passes over each row while it is in the cache."""

from math import prod

from xdsl.dialects import math
from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, dtype_of, shape_of
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.approximations import exp_of_nonpositive
from itc_mlir.lowering.kernels.expression import Expression, allocate_output, members_of
from itc_mlir.lowering.kernels.general.copies import reshaped, with_dense_rows
from itc_mlir.lowering.kernels.general.reduction import Combiner, Elements, reduce_row
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.tiles import vector_widths
from itc_mlir.lowering.scalar import Element
from itc_mlir.support.sizes import least

_SUM, _MAX = Combiner("sum", F32), Combiner("max", F32)
_CYCLES_PER_VECTOR = 4


def is_row_norm(producer: Operation) -> bool:
    if not isinstance(producer, itc.RowNormOp | itc.SoftmaxOp) or dtype_of(producer.input) != F32:
        return False
    last_axis = len(shape_of(producer.input)) - 1
    return isinstance(producer, itc.RowNormOp) or producer.axis.value.data == last_axis


def lower_row_norm(planner: KernelPlanner, op: Operation) -> None:
    norm = members_of(op)[0]
    *outer, width = shape_of(norm.operands[0])
    rows, order, lanes = prod(outer), tuple(range(len(outer) + 1)), planner.target.lanes
    source = with_dense_rows(
        planner, reshaped(planner, planner.view(norm.operands[0]), (rows, width))
    )
    epilogue = Expression.epilogue(planner, op).arranged(planner, order, (rows, width))
    output = allocate_output(planner, op, order, (rows, width))
    tasks = least(rows, planner.threads_for(rows * width * _CYCLES_PER_VECTOR // lanes))
    kind = norm.name.removeprefix("itc.")
    planner.launch(kind, (tasks,), _normalize, tasks, norm, source, epilogue, output)


def _normalize(
    k: KernelBuilder, tasks: int, norm: Operation, source: View, epilogue: Expression, output: View
) -> None:
    k.contract = True
    (rows, width), lanes = source.shape, k.target.lanes
    share = k.share(k.task[0], tasks, rows)
    for row in k.loop(share.start, share.stop):
        if isinstance(norm, itc.RowNormOp):
            normalized = _standardize(k, norm, source[row])
        else:
            normalized = _softmax(k, source[row])
        for start, count in k.tiles(width, 4 * lanes):
            vectors = [normalized(start + at, size) for at, size in vector_widths(count, lanes)]
            epilogue.finish(k, vectors, (row, start), output[row])


def _standardize(k: KernelBuilder, norm: itc.RowNormOp, row: View) -> Elements:
    (width,) = row.shape
    mean: Element | int = 0
    if isinstance(norm, itc.LayerNormOp):
        mean = reduce_row(k, _SUM, width, lambda at, lanes: k.load(row, at, lanes=lanes)) / width

    def centred(at: Position, lanes: int) -> Element:
        return k.load(row, at, lanes=lanes) - mean

    # A second pass for the variance stays accurate when the mean dwarfs the spread.
    squares = reduce_row(k, _SUM, width, lambda at, lanes: (x := centred(at, lanes)) * x)
    scale = 1 / (squares / width + norm.epsilon.value.data).apply(math.SqrtOp)
    return lambda at, lanes: centred(at, lanes) * scale


def _softmax(k: KernelBuilder, row: View) -> Elements:
    (width,) = row.shape
    exponentials = k.scratch([width], F32)
    peak = reduce_row(k, _MAX, width, lambda at, lanes: k.load(row, at, lanes=lanes))

    def exponential(at: Position, lanes: int) -> Element:
        value = exp_of_nonpositive(k.load(row, at, lanes=lanes) - peak)
        k.store(value, exponentials, at)
        return value

    scale = 1 / reduce_row(k, _SUM, width, exponential)
    return lambda at, lanes: k.load(exponentials, at, lanes=lanes) * scale
