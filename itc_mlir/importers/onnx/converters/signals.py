"""Fourier transforms, filter banks and counts of n-grams."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

import numpy as np

from itc_mlir.dialects import itc
from itc_mlir.dialects.types import F32, I64
from itc_mlir.importers.graph.fourier import Complex, transform
from itc_mlir.importers.graph.movement import flipped, padded
from itc_mlir.importers.graph.refusals import refuse_if
from itc_mlir.importers.graph.values import Value, concat
from itc_mlir.importers.onnx.registry import Node, converts, dtype_for
from itc_mlir.importers.onnx.shapes import Ints, axis_within, floats, ints
from itc_mlir.support.sizes import Dim


def _parts(x: Value) -> Complex | Value:
    """The last axis holds a real part, and perhaps an imaginary one."""
    refuse_if(x.shape[-1] not in (1, 2), "its last axis must have 1 or 2 entries")
    parts = [x.narrow(-1, n, 1).reshape(x.shape[:-1]) for n in range(x.shape[-1])]
    return Complex(*parts) if parts[1:] else parts[0]


def _resized(x: Value, length: Dim) -> Value:
    """Cut or filled with zeros along the axis before the parts."""
    return padded(x, [0] * x.rank, [*[0] * (x.rank - 2), length - x.shape[-2], 0], 0)


@converts("DFT")
def dft(
    node: Node,
    x: Value,
    length: Value | None = None,
    axis: Ints = -2,
    *,
    inverse: int,
    onesided: int,
) -> Value:
    along = axis_within(x.rank, ints(axis, "axis")[0])
    x, is_real = x.move_axis(along, -2), inverse and onesided
    (count,) = (
        ints(length, "length") if length else [2 * x.shape[-2] - 2 if is_real else x.shape[-2]]
    )
    if is_real:  # The missing half mirrors the given one.
        x = _resized(x, count // 2 + 1)
        x = concat([x, flipped(x.narrow(-2, 1, (count - 1) // 2), [-2]) * np.array([1, -1])], -2)
    signal = _parts(_resized(x, count))
    if not inverse:
        return transform(signal, count // 2 + 1 if onesided else count).pairs().move_axis(-2, along)
    y = transform(signal.conj() if isinstance(signal, Complex) else signal).conj().pairs() / count
    return (y.narrow(-1, 0, 1) if is_real else y).move_axis(-2, along)


@converts("STFT")
def stft(
    node: Node,
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int,
) -> Value:
    refuse_if(not window and not length, "it has neither a window nor a frame length")
    (hop,), (size,) = ints(step, "step"), ints(length, "length") if length else window.shape  # pyright: ignore[reportOptionalMemberAccess]
    x, arange = x.reshape([*x.shape, 1][:3]), node.builder.arange
    starts = arange((x.shape[1] - size) // hop + 1).along(0, 2) * hop
    frames = x.gather(starts + arange(size), 1)
    frames = frames * window.along(0, 2) if window else frames
    # Exporters spell a phase as a quotient, and count on noise to keep it from being 0 / 0.
    return transform(_parts(frames), size // 2 + 1 if onesided else size, exact_zeros=False).pairs()


@converts("MelWeightMatrix")
def mel_weights(node: Node, *given: Value, output_datatype: int) -> Value:
    bands, length, rate, low, high = (floats(x, "inputs")[0] for x in given)
    first, last = (np.log10(1 + hertz / 700) for hertz in (low, high))
    mels = first + (last - first) / (bands + 2) * np.arange(bands + 2)
    edges = (length + 1) * 700 * (10**mels - 1) // rate
    bins, (left, centre, right) = (
        np.arange(length // 2 + 1)[:, None],
        (edges[n:][:bands] for n in range(3)),
    )
    rising, falling = (
        (bins - left) / np.maximum(centre - left, 1),
        (right - bins) / np.maximum(right - centre, 1),
    )
    weights = np.where(bins == centre, 1, np.where(bins < centre, rising, falling).clip(0))
    return node.builder.constant(weights, dtype_for(output_datatype))


@converts("TfIdfVectorizer")
def count_n_grams(
    node: Node,
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int],
    weights: Sequence[float] = (),
) -> Value:
    rows, parts = x.cast(I64).with_rank(2), list[Value]()
    for size, (start, stop) in enumerate(pairwise([*ngram_counts, len(pool_int64s)]), 1):
        grams = np.array(pool_int64s[start:stop], I64).reshape(-1, size)
        counts = node.builder.constant(0, F32).broadcast([rows.shape[0], 1, len(grams)])
        is_wanted = min_gram_length <= size <= max_gram_length and len(grams)
        for gap in range(1, 2 + max_skip_count * (size > 1)) if is_wanted else ():
            if (places := rows.shape[1] - (size - 1) * gap) > 0:
                tokens = (
                    rows.narrow(1, n * gap, places).reshape([rows.shape[0], places, 1])
                    for n in range(size)
                )
                matches = reduce(Value.__and__, map(Value.eq, tokens, grams.T))
                counts = counts + matches.cast(F32).reduce("sum", [1])
        parts.append(counts)
    counts = concat(parts, 2).reshape([rows.shape[0], len(ngram_indexes)])
    places = np.eye(max(ngram_indexes) + 1)[[*ngram_indexes]]
    counts = counts.apply(itc.MatmulOp, counts.like(places))
    counts = counts.minimum(1) if mode == "IDF" else counts
    counts = counts * np.array(weights) if weights and mode != "TF" else counts
    return counts.reshape([*x.shape[:-1], places.shape[1]])
