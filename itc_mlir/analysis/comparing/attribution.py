"""Separates the error that a layer causes from the error that it inherits.

The candidate is run with the reference's tensors substituted for its own, so any difference in a
tensor comes from the layer that produced it. Each layer's error is then injected alone into a run
of the reference. The resulting change in the outputs is that layer's effect.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from xdsl.ir import SSAValue

from itc_mlir.analysis.comparing.alignment import Alignment, Pair, Values
from itc_mlir.analysis.comparing.difference import OutputDifference, power, signal_and_error
from itc_mlir.analysis.comparing.graph import Replay
from itc_mlir.analysis.comparing.versions import Interpreted, Native
from itc_mlir.dialects.types import F32, Array
from itc_mlir.support.errors import ExecutionError
from itc_mlir.transforms.quantization.samples import Sample

Cause = TypeVar("Cause", bound=Hashable)

_MOST_REPLAYS = 256
"""Each runs much of the model, so in a very deep one only the noisiest causes get one."""
_NEGLIGIBLE_SHARE = 1e-8


@dataclass(frozen=True)
class LocalError:
    pair: Pair
    of_rounding: bool
    """Whether it comes from the pair's quantizer, and not from its weights or arithmetic."""
    error: Array
    noise: float
    """Its power, as a share of the tensor's."""


def local_errors(
    alignment: Alignment, expected: Values, candidate: Interpreted, sample: Sample
) -> Iterator[LocalError]:
    given: Values = {pair.candidate: expected[pair.reference] for pair in alignment.pairs}
    got = rounded = unrounded = candidate.forced(sample, given)
    if quantizers := list(alignment.quantized):
        unrounded = candidate.interpret(sample, given, given, quantizers).values
        if isinstance(candidate, Native):
            rounded = candidate.interpret(sample, given, given).values
    for pair in alignment.pairs:
        value = pair.candidate
        signal, error = signal_and_error(given[value], got[value])
        parts = {False: error}
        if pair.quantizer and np.isfinite(error).all():
            _, rounding = signal_and_error(unrounded[value], rounded[value])
            parts = {False: error - rounding, True: rounding}
        for of_rounding, part in parts.items():
            if noise := power(part):
                yield LocalError(pair, of_rounding, part.astype(F32), noise / (power(signal) or 1))


class Effects(Generic[Cause]):
    """Accumulates each cause's local noise, and the error that it produces in the outputs."""

    def __init__(
        self, reference: Interpreted, cause_of: Callable[[LocalError], Cause], replays: bool = True
    ) -> None:
        self._reference, self._cause_of, self._replays = reference, cause_of, replays
        self.on_outputs = defaultdict[Cause, OutputDifference](OutputDifference)
        self.noise = defaultdict[Cause, float](float)
        """Summed over the samples, as is the part of it that is of rounding."""
        self.rounding_noise = defaultdict[Cause, float](float)
        self.samples = 0

    def add(self, sample: Sample, errors: Iterator[LocalError]) -> None:
        by_cause, noise = defaultdict[Cause, dict[SSAValue, Array]](dict), dict[Cause, float]()
        for local in errors:
            cause, value = self._cause_of(local), local.pair.reference
            by_cause[cause][value] = by_cause[cause].get(value, 0) + local.error
            noise[cause] = noise.get(cause, 0) + local.noise
            self.noise[cause] += local.noise
            self.rounding_noise[cause] += local.noise if local.of_rounding else 0
        self.samples += 1
        if self._replays:
            self._replay(sample, by_cause, noise)

    def _replay(
        self, sample: Sample, by_cause: Mapping[Cause, Values], noise: dict[Cause, float]
    ) -> None:
        replay = Replay(self._reference.module, self._reference.interpret(sample).values)
        clean, floor = (
            replay.outputs({}),
            _NEGLIGIBLE_SHARE * min(max(noise.values(), default=0), 1),
        )
        for cause, own in Counter(noise).most_common(_MOST_REPLAYS):
            if own >= floor:
                self.on_outputs[cause].add(clean, _outputs(replay, by_cause[cause], clean))


def _outputs(replay: Replay, errors: Values, clean: list[Array]) -> list[Array]:
    try:
        return replay.outputs(errors)
    except ExecutionError:  # The error sent an index out of range, and nothing is worse.
        return [np.full(array.shape, np.nan) for array in clean]
