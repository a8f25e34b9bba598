"""Writes to a key-value cache, in place."""

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.lowering.kernels.builder import KernelBuilder, View
from itc_mlir.lowering.kernels.general.copies import copy
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.scalar import checked_index
from itc_mlir.support.sizes import least


def is_cache_update(producer: Operation) -> bool:
    # The kernel touches only the new rows, so it cannot run an epilogue.
    return isinstance(producer, itc.UpdateCacheOp) and not isinstance(
        producer.parent_op(), itc.FusedOp
    )


def lower_cache_update(planner: KernelPlanner, op: Operation) -> None:
    assert isinstance(op, itc.UpdateCacheOp)
    cache, rows, position = map(planner.view, op.operands)
    if planner.may_overwrite(op.cache) and rows.buffer is not cache.buffer:
        planner.own(op.result, cache)
    else:
        cache = copy(planner, cache, planner.allocate(op.result))
    tasks = least(rows.shape[1], planner.threads_for(rows.size // planner.target.lanes))
    planner.launch("update_cache", (tasks,), _write_rows, op, tasks, cache, rows, position)


def _write_rows(
    k: KernelBuilder, op: itc.UpdateCacheOp, tasks: int, cache: View, rows: View, position: View
) -> None:
    batch, heads, count, features = rows.shape
    share = k.share(k.task[0], tasks, heads)
    for row in k.loop(count):
        given = k.load(position, row) if position.shape else k.load(position)
        place = k.position(checked_index(k, op, given, op.positions)) + (
            0 if position.shape else row
        )
        for n in k.loop(batch):
            for head in k.loop(share.start, share.stop):
                for at, lanes in k.tiles(features, k.target.lanes):
                    new = k.load(rows, n, head, row, at, lanes=lanes).to(cache.dtype)
                    k.store(new, cache, n, head, place, at, lanes=lanes)
