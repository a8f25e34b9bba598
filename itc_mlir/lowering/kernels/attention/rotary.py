"""Rotary embedding in one pass, with each half of a row read once."""

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, dtype_of, shape_of
from itc_mlir.lowering.kernels.builder import KernelBuilder, View
from itc_mlir.lowering.kernels.builder.index import unravel
from itc_mlir.lowering.kernels.expression import Expression, allocate_output, members_of
from itc_mlir.lowering.kernels.planner import KernelPlanner

_CYCLES_PER_VECTOR = 3


def is_rotary(producer: Operation) -> bool:
    return isinstance(producer, itc.RotaryOp) and dtype_of(producer.input) == F32


def lower_rotary(planner: KernelPlanner, op: Operation) -> None:
    shape = shape_of(op.results[0])
    x, cos, sin = (planner.view(value).broadcast_to(shape) for value in members_of(op)[0].operands)
    epilogue = Expression.epilogue(planner, op)
    output = allocate_output(planner, op, tuple(range(len(shape))), shape)
    tasks = planner.threads_for(x.size * _CYCLES_PER_VECTOR // planner.target.lanes)
    planner.launch("rotary", (tasks,), _rotate, tasks, x, cos, sin, epilogue, output)


def _rotate(
    k: KernelBuilder, tasks: int, x: View, cos: View, sin: View, epilogue: Expression, output: View
) -> None:
    half = x.shape[-1] // 2
    share = k.share(k.task[0], tasks, x.size // x.shape[-1])
    for number in k.loop(share.start, share.stop):
        row = unravel(number, x.shape[:-1])
        for at, lanes in k.tiles(half, k.target.lanes):
            first, second = (k.load(x, *row, start, lanes=lanes) for start in (at, at + half))
            for start, own, other in ((at, first, -second), (at + half, second, first)):
                cosine, sine = (k.load(table, *row, start, lanes=lanes) for table in (cos, sin))
                turned = k.broadcast(own * cosine + other * sine, lanes)
                epilogue.finish(k, [turned], (*row, start), output[row])
