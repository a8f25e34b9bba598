"""Inputs to run a model on when the user gives none."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.dialects.module import input_types
from itc_mlir.dialects.types import BOOL, FLOATS, Array, dtype_of, shape_of
from itc_mlir.dialects.varying import axes_of
from itc_mlir.runtime.program import TensorSpec
from itc_mlir.support.errors import ExecutionError, InputError

Run = Callable[..., Sequence[Array]]

_SHORT = 8
_INTEGERS = ([*range(-99, 0), *range(1, 100)], range(8), range(1, 4), range(2))
"""The values to try, from the most telling to those that suit a mask or a small table."""


def example_specs(module: ModuleOp) -> list[TensorSpec]:
    typical = axes_of(module).typical_shape
    return [TensorSpec(typical(shape_of(t)), dtype_of(t)) for t in input_types(module)]


def trial_specs(module: ModuleOp) -> list[TensorSpec]:
    """The example's, but short where the data decides how much work they make."""
    axes, shapes = axes_of(module), [*map(shape_of, input_types(module))]
    short = replace(axes, example={x: min(n, _SHORT) for x, n in axes.example.items()})
    axes = short if axes.rooms and short.broken_by(short.example) is None else axes
    return [
        TensorSpec(axes.typical_shape(n), dtype_of(t))
        for n, t in zip(shapes, input_types(module), strict=True)
    ]


def made_up_inputs(
    specs: Iterable[TensorSpec], run: Run | None = None, seed: int = 0
) -> tuple[Array, ...]:
    """Seeded floats, and ones for the rest: a full mask, a likely index, a safe divisor.

    With `run`, each integer input then varies as widely as the model allows: its results must
    stay as finite as they were, and its checks of indices and divisors must hold.
    """
    rng = np.random.default_rng(seed)
    inputs = [
        np.asarray((rng.standard_normal if x.dtype in FLOATS else np.ones)(x.shape)).astype(x.dtype)
        for x in specs
    ]
    integers = [number for number, x in enumerate(inputs) if x.dtype not in FLOATS]
    faults = _faults(run, inputs) if run and integers else 0
    for number in integers if run else ():
        ones = inputs[number]
        for values in _INTEGERS[-1:] if ones.dtype == BOOL else _INTEGERS:
            inputs[number] = np.asarray(rng.choice(values, ones.shape)).astype(ones.dtype)
            if (found := _faults(run, inputs)) <= min(faults, 1):  # pyright: ignore[reportArgumentType]
                faults = found
                break
            inputs[number] = ones
    return tuple(inputs)


def _faults(run: Run, inputs: Sequence[Array]) -> int:
    """2 if the run fails, and 1 if a result is not finite."""
    try:
        return any(x.dtype in FLOATS and not np.isfinite(x).all() for x in run(*inputs))
    except ExecutionError:
        return 2


def trial_run(
    run: Run, given: Sequence[Array] | None, specs: Iterable[TensorSpec], may_grow: bool = False
) -> tuple[Sequence[Array], Sequence[Array]] | None:
    """The given or else made-up inputs, and their results. None if the model refuses the latter."""
    try:
        inputs = given or made_up_inputs(specs, None if may_grow else run)
    except InputError:  # The usual sizes do not meet the model's conditions.
        return None
    if (
        may_grow and not given
    ):  # A float may be a speed, and one near 0 would ask for hours of sound.
        inputs = [(x / 10 + 1).astype(x.dtype) if x.dtype in FLOATS else x for x in inputs]
    try:
        return inputs, run(*inputs)
    except (ExecutionError, InputError):
        if given:
            raise
        return None
