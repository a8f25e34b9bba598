"""Writes to a key-value cache, in place."""

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.general.copies import copy
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.scalar import checked_index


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
    planner.launch("update_cache", (1,), _write_rows, op, cache, rows, position)


def checked_position(
    k: KernelBuilder, op: itc.UpdateCacheOp | itc.CachedAttentionOp, position: View
) -> Position:
    return k.position(checked_index(k, op, k.load(position), op.positions))


def _write_rows(
    k: KernelBuilder, op: itc.UpdateCacheOp, cache: View, rows: View, position: View
) -> None:
    start, (batch, heads, count, features) = checked_position(k, op, position), rows.shape
    for n in k.loop(batch):
        for head in k.loop(heads):
            for row in k.loop(count):
                for at, lanes in k.tiles(features, k.target.lanes):
                    new = k.load(rows, n, head, row, at, lanes=lanes)
                    k.store(new, cache, n, head, start + row, at, lanes=lanes)
