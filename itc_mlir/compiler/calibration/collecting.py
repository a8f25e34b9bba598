"""Runs a float module on data, and keeps statistics of every layer's input."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.compiler.calibration.float_program import FloatProgram, Tap
from itc_mlir.compiler.calibration.observers import HistogramObserver, MomentsObserver
from itc_mlir.compiler.settings import Settings
from itc_mlir.dialects import itc
from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.types import Array
from itc_mlir.ir.interpreter.threads import numpy_pool
from itc_mlir.support.errors import ExecutionError, InputError
from itc_mlir.support.progress import progress
from itc_mlir.transforms.quantization.calibration import Calibration
from itc_mlir.transforms.quantization.layers import find_layers
from itc_mlir.transforms.quantization.padding import real_positions
from itc_mlir.transforms.quantization.samples import Sample, items_of, samples_for
from itc_mlir.transforms.quantization.statistics import Statistics, channels_of

_KEPT_SAMPLES = 4


def collect(
    module: ModuleOp, data: Any, settings: Settings, program: FloatProgram | None = None
) -> Calibration:
    """Calibrate a simplified module. `data` is read once, a sample at a time.

    A caller that has more use for the module's machine code passes its own `program`.
    """
    program, items = program or FloatProgram(module, settings, with_results=False), items_of(data)
    layers, main, kept = find_layers(module), main_function(module), list[Sample]()
    by_taps = defaultdict[tuple[Tap, ...], dict[str, list[itc.WeightedOp]]](dict)
    for layer in layers:
        if ops := [op for op in layer.ops if op.parent_op() is main]:
            by_taps[tuple(map(Tap.of, ops))][layer.name] = ops
    groups = [_Readers(taps, readers) for taps, readers in by_taps.items()]
    find_positions = real_positions(module)
    total = len(items) if isinstance(items, list | tuple) else None
    with numpy_pool(settings.threads) as pool, progress("Calibrating", total) as advance:

        def observe(positions: Sequence[Array], tapped: Mapping[Tap, Array]) -> None:
            tapped = {
                tap: x if tap.is_image else _unpadded(x, positions) for tap, x in tapped.items()
            }
            list(pool.map(lambda group: group.add(tapped), groups))

        for index, sample in enumerate(samples_for(module, _counted(items, advance))):
            try:
                program(*sample, observe=partial(observe, find_positions(sample)))
            except ExecutionError as error:
                raise InputError(f"calibration sample {index} cannot run: {error}") from error
            if index < _KEPT_SAMPLES:
                kept.append(tuple(map(np.copy, sample)))
        found = ChainMap(*pool.map(_Readers.statistics, groups))
    if not kept:
        raise InputError("the calibration data is empty\nhint: a generator can be read only once")
    fingerprints = {one.name: one.fingerprint for one in layers if one.name in found}
    return Calibration({name: found[name] for name in fingerprints}, fingerprints, kept)


def _unpadded(rows: Array, positions: Sequence[Array]) -> Array:
    """Padding can be most of a batch, and would otherwise decide the ranges and the rounding."""
    fitting = [real for real in positions if rows.ndim > 2 and real.shape == rows.shape[:2]]
    kept = np.logical_and.reduce(fitting)
    return rows[kept] if kept.any() and not kept.all() else rows


def _counted(items: Iterable[Any], advance: Callable[[], None]) -> Iterator[Any]:
    for item in items:
        yield item
        advance()


class _Readers:
    """Layers that read the same tensors share a histogram, and moments if their windows agree."""

    def __init__(self, taps: Sequence[Tap], layers: Mapping[str, list[itc.WeightedOp]]) -> None:
        name, (op, *_) = next(iter(layers.items()))
        self._taps, self._histogram = taps, HistogramObserver(name, channels_of(op))
        self._names = defaultdict[Hashable, list[str]](list)
        for name, ops in layers.items():
            view = tuple((getattr(op, "window", None), op.properties.get("groups")) for op in ops)
            self._names[view].append(name)
        self._moments = [MomentsObserver(layers[names[0]]) for names in self._names.values()]

    def add(self, tapped: Mapping[Tap, Array]) -> None:
        for number, tap in enumerate(self._taps):
            if tap in tapped:
                input = self._histogram.add(tapped[tap])
                for moments in self._moments:
                    moments.add(number, input)

    def statistics(self) -> dict[str, Statistics]:
        histogram, found = self._histogram.result(), dict[str, Statistics]()
        for names, moments in zip(self._names.values(), self._moments, strict=True):
            found |= dict.fromkeys(names, Statistics(histogram, moments.result()))
        return found
