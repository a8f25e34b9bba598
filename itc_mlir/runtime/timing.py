"""The time that each step of a model takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itc_mlir.runtime.executable import Executable


def step_seconds(executable: Executable, inputs: Sequence[Any], runs: int) -> NDArray[np.float64]:
    """Run the model, and give a row for each run with a column for each step.

    A step in a loop has the time of its last round, and the earlier rounds count for the step
    before the loop. A step that did not run has 0.
    """
    if executable.program.axes.rooms:
        executable(*inputs)
    buffers, (sizes, *_) = executable.prepare(inputs)
    addresses = [buffer.ctypes.data for buffer in buffers] + sizes
    timespecs = np.zeros((runs, len(executable.program.steps) + 1, 2), np.int64)
    for row in timespecs:
        executable.run(addresses, row.ctypes.data)
    stamps = timespecs @ [10**9, 1]
    ran = (stamps[:, :-1] > 0) & [step.tasks > 0 for step in executable.program.steps]
    return np.where(ran, np.diff(stamps, axis=1), 0) / 1e9
