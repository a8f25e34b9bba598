"""Runs a fused chain of layers row by row."""

from collections.abc import Sequence
from functools import partial
from math import prod

from itc_mlir.dialects.types import FLOATS
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.builder.index import ceil_div
from itc_mlir.lowering.kernels.expression import Expression
from itc_mlir.lowering.kernels.layer import RowLayer
from itc_mlir.lowering.kernels.planner import KernelPlanner
from itc_mlir.lowering.kernels.staging import SlidingRows, readable, row_writer
from itc_mlir.support.sizes import greatest, is_fixed, least

_ROWS_PER_HALO_ROW = 14
"""A strip recomputes the rows that it shares with its neighbours, so it should not be short."""


def run_by_rows(
    planner: KernelPlanner, layers: Sequence[RowLayer], image: Expression, output: View
) -> None:
    """Run a chain in which each layer computes rows on demand, so only a few rows are stored."""
    batch, height = output.shape[:2]
    work = sum(layer.multiply_adds for layer in layers)
    reads = sum(prod(layer.geometry.output) * prod(layer.geometry.window.size) for layer in layers)
    threads = planner.threads_for(greatest(work, reads) // planner.target.lanes // 2)
    per_image = ceil_div(
        threads if is_fixed(threads) else planner.threads, layers[0].usual.input[0]
    )
    if per_image > 1:
        per_image *= greatest(1, least(4, height // (per_image * _ROWS_PER_HALO_ROW)))
    strips, kind = least(height, per_image), "_".join(layer.kind for layer in layers)
    planner.launch(
        kind,
        (batch, strips),
        _compute_strip,
        *(image, layers, strips, output),
        multiply_adds=work,
        integer=layers[0].dtype not in FLOATS,
    )


def _compute_strip(
    k: KernelBuilder, image: Expression, layers: Sequence[RowLayer], strips: int, output: View
) -> None:
    k.contract = True
    n, strip = k.task
    direct, write = readable(layers[0], image), row_writer(k, image, n)
    for layer in layers:
        if layer is layers[0] and direct:
            write = partial(_write_from_image, k, layer, direct, n)
        else:
            write = partial(_write_from_ring, k, layer, SlidingRows(k, layer, write), n)
    rows = k.share(strip, strips, output.shape[1])
    for y in k.loop(rows.start, rows.stop):
        write(y, output[n, y])


def _write_from_image(
    k: KernelBuilder, layer: RowLayer, image: View, n: Position, y: Position, row: View
) -> None:
    layer.compute_row(k, image[n].__getitem__, row, n, y)


def _write_from_ring(
    k: KernelBuilder, layer: RowLayer, ring: SlidingRows, n: Position, y: Position, row: View
) -> None:
    layer.compute_row(k, ring.advance_to(y), row, n, y)
