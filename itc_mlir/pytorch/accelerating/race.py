"""The safety net: native code that loses to eager PyTorch is not used."""

from collections.abc import Callable
from timeit import timeit

from itc_mlir.pytorch.accelerating.fallbacks import AllInPyTorch

_LEAST_SECONDS = 0.003
"""A shorter call cannot be timed in a few runs, and has little to lose."""
_CLEAR_WIN, _CLEAR_LOSS = 0.7, 1.2
"""As shares of eager's time. Its first run is slow, and a busy machine must not decide."""
_ROUNDS = 4


def require_no_slower(
    native: Callable[[], object], eager: Callable[[], object], first_eager: float
) -> None:
    """Each side's best time counts. `first_eager` is that of a run that has been made."""
    ours, theirs = timeit(native, number=1), first_eager * _CLEAR_WIN / _CLEAR_LOSS
    for round_ in range(_ROUNDS):
        if ours < max(_LEAST_SECONDS, _CLEAR_LOSS * theirs):
            return
        seconds = timeit(eager, number=1)
        theirs = min(theirs, seconds) if round_ else seconds
        ours = min(ours, timeit(native, number=1), timeit(native, number=1))
    if ours >= max(_LEAST_SECONDS, _CLEAR_LOSS * theirs):
        raise AllInPyTorch(f"its native code takes {ours / theirs:.1f} times as long as PyTorch")
