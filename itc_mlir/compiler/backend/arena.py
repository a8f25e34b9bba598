"""Places buffers in one arena, so that those that are never alive together share memory."""

from bisect import insort
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from itc_mlir.runtime.memory import aligned


@dataclass(frozen=True)
class Lifetime:
    size: int
    first_step: int
    last_step: int


def plan_arena(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each buffer's offset, and the arena's size. Low gaps go first, being warmest in cache."""
    offsets, total = [0] * len(buffers), 0
    taken: list[tuple[int, int]] = []
    starting, ending = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for number, buffer in enumerate(buffers):
        starting[buffer.first_step].append(number)
        ending[buffer.last_step].append(number)
    for step in sorted({*starting, *ending}):
        for number in starting[step]:
            size = aligned(buffers[number].size)
            offsets[number] = _first_gap(taken, size)
            insort(taken, (offsets[number], size))
            total = max(total, offsets[number] + size)
        for number in ending[step]:
            taken.remove((offsets[number], aligned(buffers[number].size)))
    return offsets, total


def _first_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    end = 0
    for offset, length in taken:
        if offset - end >= size:
            break
        end = max(end, offset + length)
    return end


def stacking(buffers: Sequence[Lifetime], offsets: Sequence[int]) -> dict[int, list[int]]:
    """For each buffer, from the lowest, those below it that are alive at the same time.

    Starting each where the highest of those ends is a right plan for any sizes.
    """
    below = {number: list[int]() for number in sorted(range(len(buffers)), key=offsets.__getitem__)}
    rank, alive = {number: place for place, number in enumerate(below)}, list[int]()
    for number in sorted(below, key=lambda number: buffers[number].first_step):
        alive = [other for other in alive if buffers[other].last_step >= buffers[number].first_step]
        for other in alive:
            lower, upper = sorted((number, other), key=rank.__getitem__)
            below[upper].append(lower)
        alive.append(number)
    return below
