"""Inputs to run a model on when the user gives none."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.dialects.module import input_types
from itc_mlir.dialects.types import FLOATS, Array, dtype_of, shape_of
from itc_mlir.dialects.varying import axes_of
from itc_mlir.runtime.made_up import Run, made_up_inputs
from itc_mlir.runtime.program import TensorSpec
from itc_mlir.support.errors import ExecutionError, InputError

_SHORT = 8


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
