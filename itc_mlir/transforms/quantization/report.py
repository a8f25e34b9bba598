"""How well a model was quantized."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import prod

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import BF16, F64, FLOATS, Array, DType, dtype_of, shape_of
from itc_mlir.dialects.varying import axes_of
from itc_mlir.support.metrics import decibels
from itc_mlir.transforms.quantization.quality import QuantizationReport
from itc_mlir.transforms.quantization.statistics import is_mask
from itc_mlir.transforms.values import size_of

_POOR_SQNR = 15.0

Trial = tuple[Sequence[Array], Sequence[Array], Sequence[Array]]
"""The expected outputs, the actual ones, and what `real_positions` gave."""


def complaint(report: QuantizationReport, example_sqnr: float | None) -> str | None:
    if not report.integer_share + report.bf16_share:
        return "nothing was quantized: no float32 convolution or linear was left to quantize"
    if report.sqnr is not None and not report.sqnr >= _POOR_SQNR:
        return (
            f"the quantized model is far from the float one: its SQNR is {report.sqnr:.1f} dB\n"
            "hint: calibrate on real inputs, or give sensitive layers 16 bits or float in a recipe"
        )
    if example_sqnr is not None and not example_sqnr >= _POOR_SQNR:
        return (
            f"the quantized model is far from the float one on the example: {example_sqnr:.1f} dB\n"
            "hint: if the example is a real input, the calibration data is unlike it"
        )
    return None


def worst_sqnr(trials: Sequence[Trial]) -> float | None:
    """Of the worst output, with each row's mean removed, and without padding and masks."""
    powers = defaultdict[int, Array](lambda: np.zeros(2))
    for expected, got, positions in trials:
        for number, (signal, other) in enumerate(zip(expected, got, strict=True)):
            if signal.dtype in FLOATS:
                powers[number] += _powers(signal, other, positions)
    return min((decibels(*pair.tolist()) for pair in powers.values()), default=None)


def _powers(signal: Array, other: Array, positions: Sequence[Array]) -> Array:
    """Of the signal and of the noise. A softmax ignores a row's mean, which can dwarf the rest."""
    signal, other = (np.atleast_1d(x).astype(F64) for x in (signal, other))
    if signal.shape != other.shape:
        return np.array([1, np.inf])
    counted = ~is_mask(signal)
    for real in (x for x in positions if x.shape == signal.shape[:2]):
        counted &= real.reshape(*real.shape, *[1] * (signal.ndim - 2))
    with np.errstate(invalid="ignore"):
        sides = np.where(counted, np.stack([signal, other - signal]), 0)
        counts = counted.sum(-1, keepdims=True)
        sides -= counted * (counts > 1) * sides.sum(-1, keepdims=True) / np.maximum(counts, 1)
    return np.nan_to_num(np.square(sides).reshape(2, -1).sum(1), nan=np.inf, posinf=np.inf)


def multiply_adds(module: ModuleOp) -> Counter[Operation]:
    typical = axes_of(module).typical
    return Counter({op: n for op in module.walk() if (n := typical(_multiply_adds(op)))})


def narrow_shares(module: ModuleOp) -> tuple[float, float]:
    """The share of the multiply-adds in integers and in bfloat16, once layers are converted."""
    counts = Counter[DType]()
    for op, count in multiply_adds(module).items():
        counts[dtype_of(op.operands[0])] += count
    integer, total = sum(n for x, n in counts.items() if x not in FLOATS), counts.total() or 1
    return integer / total, counts[BF16] / total


def _multiply_adds(op: Operation) -> int:
    match op:
        case itc.WeightedOp() | itc.GroupedLinearOp():
            return size_of(op.result) * prod(shape_of(op.weight)[1:])
        case itc.RecurrentOp():
            return size_of(op.input) * op.hidden_size
        case itc.MatmulOp():
            return size_of(op.result) * shape_of(op.lhs)[-1]
        case itc.AttentionOp():
            return (size_of(op.query) + size_of(op.result)) * shape_of(op.key)[2]
        case _:
            return 0
