"""The product of two activations, whose depth and width may vary as well as its rows.

Nothing can be packed ahead, so each task packs one panel of the right factor into its own scratch
memory and multiplies a band of rows with it. Both factors are read where they lie, at any strides.
"""

from math import prod

from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, dtype_of, shape_of
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.expression import Expression, allocate_output, members_of
from itc_mlir.lowering.kernels.general.copies import reshaped
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.products.tiles import Accumulators, most_rows
from itc_mlir.support.sizes import greatest, is_fixed, least

_TASKS_PER_THREAD = 2
_LEAST_BAND = 24
"""Rows. A shorter band spends more on packing its panel than it saves."""
_MOST_ROWS = 12


def is_product_of_activations(producer: Operation) -> bool:
    return isinstance(producer, itc.MatmulOp) and dtype_of(producer.lhs) == F32


def lower_product_of_activations(planner: KernelPlanner, op: Operation) -> None:
    product, shape, target = members_of(op)[0], shape_of(op.results[0]), planner.target
    lhs, rhs = (
        planner.view(factor).broadcast_to((*shape[:-2], *shape_of(factor)[-2:]))
        for factor in product.operands
    )
    epilogue, order, depth = Expression.epilogue(planner, op), (*range(len(shape)),), lhs.shape[-1]
    if len(shape) > 2 and not any(rhs.strides[:-2]):  # Then the whole batch shares its panels.
        shape, rhs = (prod(shape[:-1]), shape[-1]), rhs[(0,) * (len(shape) - 2)]
        lhs = reshaped(planner, lhs, (shape[0], depth))
        epilogue = epilogue.arranged(planner, order, shape)
    output = allocate_output(planner, op, order, shape)
    *batch, rows, columns = output.shape
    vectors = 4 if target.registers > 16 else 2
    vectors = min(vectors, ceil_div(columns, target.lanes)) if is_fixed(columns) else vectors
    panels, work = ceil_div(columns, vectors * target.lanes), prod(shape) * depth
    wanted = ceil_div(planner.threads * _TASKS_PER_THREAD, greatest(1, prod(batch) * panels))
    bands = greatest(1, least(wanted, rows // _LEAST_BAND)) if planner.threads > 1 else 1
    planner.launch(
        "matmul",
        (*batch, bands, panels),
        _multiply,
        *(lhs, rhs, vectors, bands, epilogue, output),
        multiply_adds=work,
    )


def _multiply(
    k: KernelBuilder,
    lhs: View,
    rhs: View,
    vectors: int,
    bands: int,
    epilogue: Expression,
    output: View,
) -> None:
    k.contract = True
    *batch, band, number = k.task
    (rows, columns), depth, lanes = output.shape[-2:], lhs.shape[-1], k.target.lanes
    width, height = vectors * lanes, min(most_rows(k.target, vectors), _MOST_ROWS)
    height = min(height, rows) if is_fixed(rows) else height
    first, is_even = number * width, is_fixed(columns) and columns % width == 0
    count = width if is_even else k.least(width, columns - first)
    panel = _packed(k, rhs[tuple(batch)], first, count, width)
    factor, sums = lhs[tuple(batch)], k.scratch([height, width], F32)
    span = k.share(band, bands, rows, height)
    for top in k.loop(span.start, span.stop, height):
        # A short last tile repeats the last row, so that one copy of the loop serves every tile.
        inputs = [factor[k.settled(k.least(top + row, rows - 1))] for row in range(height)]
        totals = Accumulators(k, [[k.splat(0, F32, lanes)] * vectors] * height)
        for step in k.loop(depth):
            loaded = [k.load(panel, step, v * lanes, lanes=lanes) for v in range(vectors)]
            for row, source in enumerate(inputs):
                totals.multiply_add(row, k.load(source, step), loaded)
        totals.store(sums)
        for row in k.loop(k.least(height, span.stop - top)):
            place = (*batch, top + row)
            for at, size in k.tiles(count, width):
                vector = k.load(sums, row, at, lanes=size)
                epilogue.finish(k, [vector], (*place, first + at), output[place])


def _packed(k: KernelBuilder, matrix: View, first: Position, count: Position, width: int) -> View:
    """`count` columns from `first` on, as `[depth, width]`. The rest hold ordinary numbers."""
    depth, lanes = matrix.shape[0], k.target.lanes
    panel = k.scratch([depth, width], F32)
    if matrix.strides[0] != 1 or matrix.strides[1] == 1:
        for step in k.loop(depth):
            if count != width:
                k.store(k.splat(0, F32, width), panel, step, 0)
            for at, size in k.tiles(count, width):
                k.store(k.load(matrix, step, first + at, lanes=size), panel, step, at, lanes=size)
        return panel
    for at in k.loop(0, width, lanes):
        for step, vector in k.columns(matrix.permuted((1, 0)), first + at):
            k.store(vector, panel, step, at)
    return panel
