"""Inputs to run a model on when the user gives none."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from itc_mlir.dialects.types import FLOATS, Array
from itc_mlir.runtime.program import TensorSpec
from itc_mlir.support.errors import ExecutionError


def made_up_inputs(specs: Iterable[TensorSpec]) -> tuple[Array, ...]:
    """Seeded floats, and ones for the rest: a full mask, a likely index, a safe divisor."""
    rng = np.random.default_rng(0)
    return tuple(
        np.asarray((rng.standard_normal if x.dtype in FLOATS else np.ones)(x.shape)).astype(x.dtype)
        for x in specs
    )


def trial_run(
    run: Callable[..., Sequence[Array]], given: Sequence[Array] | None, specs: Iterable[TensorSpec]
) -> tuple[Sequence[Array], Sequence[Array]] | None:
    """The given or else made-up inputs, and their results. None if the model refuses the latter."""
    inputs = given or made_up_inputs(specs)
    try:
        return inputs, run(*inputs)
    except ExecutionError:
        if given:
            raise
        return None
