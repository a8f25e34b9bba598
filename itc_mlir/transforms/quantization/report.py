"""How well a model was quantized."""

from collections import Counter
from collections.abc import Sequence
from math import prod

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from itc_mlir.dialects import itc
from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.types import BF16, F64, FLOATS, Array, DType, dtype_of, shape_of
from itc_mlir.dialects.varying import axes_of
from itc_mlir.support.metrics import decibels
from itc_mlir.transforms.quantization.quality import QuantizationReport
from itc_mlir.transforms.quantization.statistics import is_mask
from itc_mlir.transforms.values import size_of

_POOR_SQNR = 15.0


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


def worst_sqnr(trials: Sequence[tuple[Sequence[Array], Sequence[Array]]]) -> float | None:
    """A trial is the expected and the actual outputs. Masks in an output would drown its errors."""
    ratios = list[float]()
    for pairs in zip(*(zip(*trial, strict=True) for trial in trials), strict=True):
        if pairs[0][0].dtype in FLOATS:
            signal, other = (
                np.concatenate(side, None).astype(F64) for side in zip(*pairs, strict=True)
            )
            real = ~is_mask(signal)
            noise = np.nan_to_num(np.square(signal[real] - other[real]).sum(), nan=np.inf)
            ratios.append(decibels(float(np.square(signal[real]).sum()), float(noise)))
    return min(ratios, default=None)


def narrow_shares(module: ModuleOp) -> tuple[float, float]:
    """The multiply-adds in integers and in bfloat16, once the layers have been converted."""
    typical, counts = axes_of(module).typical, Counter[DType]()
    for op in main_function(module).walk():
        if count := typical(_multiply_adds(op)):
            counts[dtype_of(op.operands[0])] += count
    integer, total = (
        sum(n for dtype, n in counts.items() if dtype not in FLOATS),
        counts.total() or 1,
    )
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
