"""The time that each step of a model takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itc_mlir.runtime.executable import Executable


def step_seconds(executable: Executable, inputs: Sequence[Any], runs: int) -> NDArray[np.float64]:
    """Run the model, and give a row for each run with a column for each step."""
    buffers, (sizes, *_) = executable.prepare(inputs)
    addresses = [buffer.ctypes.data for buffer in buffers] + sizes
    timespecs = np.zeros((runs, len(executable.program.steps) + 1, 2), np.int64)
    for row in timespecs:
        executable.run(addresses, row.ctypes.data)
    return np.diff(timespecs @ [10**9, 1], axis=1) / 1e9
