"""8-bit products by Arm's `smmla`, which does the work of two dot products."""

from collections.abc import Sequence
from dataclasses import dataclass

from itc_mlir.dialects.types import I32
from itc_mlir.lowering.kernels.builder import KernelBuilder, Position, View
from itc_mlir.lowering.kernels.products.arithmetic import ByteProduct, Factors, Prefetch
from itc_mlir.lowering.scalar import Element

_INTERLEAVED_WORDS = [0, 4, 1, 5], [2, 6, 3, 7]
_INTERLEAVED_HALVES = [0, 1, 4, 5], [2, 3, 6, 7]
_SIGN_BITS = -0x7F7F7F80


@dataclass
class MatrixProduct(ByteProduct):
    """Takes two pixels and two steps at once. A last pixel or step is left to the dot product.

    The weights are packed as for that, and are rearranged in registers. While it runs, the two
    accumulators of a pair of pixels hold a 2 x 2 block for each half of the channels.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.spare_registers = 3

    def add_run(self, k: KernelBuilder, factors: Factors, prefetch: Prefetch) -> None:
        steps, totals, runs = factors.runs[0].size // self.depth, factors.totals, factors.runs
        pairs = range(0, len(runs) - 1, 2)

        def exchange_halves() -> None:
            for row in pairs:
                blocks = [
                    _mixed(k, x, _INTERLEAVED_HALVES)
                    for x in zip(totals[row], totals[row + 1], strict=True)
                ]
                totals[row], totals[row + 1] = zip(*blocks, strict=True)

        exchange_halves()
        for double in k.loop(steps // 2):
            both = 2 * double, 2 * double + 1
            for step in both:
                prefetch(step, 0, 1)
            words = [[self.weight(k, column, step) for column in factors.columns] for step in both]
            for step, weights in zip(both, words, strict=True) if len(runs) % 2 else ():
                (x,) = self.inputs(k, runs[-1], step)
                totals.multiply_add(len(runs) - 1, x, weights, self.multiply_add)
            halves = [_mixed(k, pair, _INTERLEAVED_WORDS) for pair in zip(*words, strict=True)]
            for row in pairs:
                x = _two_rows(k, runs[row : row + 2], double)
                for side, weights in enumerate(zip(*halves, strict=True)):
                    totals.multiply_add(
                        row + side, x, weights, lambda a, b, total: k.dot("i8-matrix", total, a, b)
                    )
        exchange_halves()
        if steps % 2:
            self.add_step(k, factors, steps - 1)


def _mixed(k: KernelBuilder, pair: Sequence[Element], picks: Sequence[list[int]]) -> list[Element]:
    return [k.shuffle(pair[0], pair[1], lanes) for lanes in picks]


def _two_rows(k: KernelBuilder, runs: Sequence[View], double: Position) -> Element:
    rows = [k.load(run, double * 8, lanes=8) for run in runs]
    return k.reinterpret(k.concat(rows), I32) ^ _SIGN_BITS
