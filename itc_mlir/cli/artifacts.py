"""A command's MODEL where it is a saved `.itc`, which needs nothing of the compiler."""

import argparse
from collections.abc import Callable, Sequence

from itc_mlir.cli.arrays import inputs_for
from itc_mlir.runtime import Executable, load
from itc_mlir.runtime.made_up import Array
from itc_mlir.runtime.model import LoadedModel
from itc_mlir.support.errors import InputError
from itc_mlir.support.files import has_suffix


def is_artifact(options: argparse.Namespace) -> bool:
    return is_file(options.model, ".itc")


def is_file(model: str, suffix: str) -> bool:
    return has_suffix(model, suffix) and not model.startswith("hf:")


def load_artifact(options: argparse.Namespace) -> tuple[Executable, Callable[[], Sequence[Array]]]:
    """A saved model's program, and a call of it on its inputs, each time from its saved state."""
    if options.quantize or options.calibration or options.dump_dir:
        raise InputError(
            f"{options.model} is already compiled, so it cannot be quantized or dumped"
        )
    model = load(options.model, threads=options.threads, target=options.target)
    if not isinstance(model, LoadedModel):
        raise InputError(f"{options.model} takes text or tokens: load it with itc_mlir.runtime")
    specs = model.executable.program.example_inputs[: len(model.inputs)]
    given = inputs_for(model.input_names, specs, options)
    if len(given) != len(specs):
        raise InputError(f"the model takes {len(specs)} inputs, not {len(given)}")
    executable = model.executable_for(inputs := model.with_state(given))
    # The written inputs and the next state follow the model's own results.
    extra = len(model.executable.outputs) - len(model.outputs)
    return executable, lambda: executable(*inputs)[: len(executable.outputs) - extra]
