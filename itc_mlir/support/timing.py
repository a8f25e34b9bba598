"""Latency, measured so that several callables can be compared on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping

_WARM_UP_CALLS = 2
_FEWEST_CALLS = 3
# Long enough for the spinning threads of OpenMP, TBB and ONNX Runtime to go to sleep.
PAUSE_SECONDS = 0.25


def median_latencies(
    calls: Mapping[str, Callable[[], object]], seconds: float = 2.0, rounds: int = 5
) -> dict[str, float]:
    """Each call's median time in seconds. They take turns, so drift affects them all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if len(calls) > 1:
                time.sleep(PAUSE_SECONDS)
            times[name] += _timed_turn(call, seconds / rounds)
    return {name: statistics.median(taken) for name, taken in times.items()}


def _timed_turn(call: Callable[[], object], seconds: float) -> list[float]:
    for _ in range(_WARM_UP_CALLS):
        call()
    taken: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(taken) < _FEWEST_CALLS:
        call()
        taken.append(time.perf_counter() - start)
    return taken
