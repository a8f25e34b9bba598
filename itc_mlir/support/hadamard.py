"""Sylvester's Hadamard matrices. SciPy has them, but takes longer to import than to compile."""

import numpy as np
from numpy.typing import NDArray


def hadamard(size: int) -> NDArray[np.float32]:
    numbers = np.arange(size)
    return (-np.float32(1)) ** np.bitwise_count(numbers[:, None] & numbers)
