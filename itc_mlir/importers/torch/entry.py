"""`itc.import_torch`."""

import warnings
from typing import Any

from torch.export import ExportedProgram
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.importers.torch.dynamic import Wishes, wishes_of
from itc_mlir.importers.torch.examples import example_call, example_inputs, require_eval_mode
from itc_mlir.importers.torch.exporting import Keywords, Model, export
from itc_mlir.importers.torch.program import ImportedProgram, imported
from itc_mlir.importers.torch.symbols import Symbols
from itc_mlir.importers.torch.varying import import_varying
from itc_mlir.support.collector import collecting_late


def import_torch(
    model: Model, args: Any = None, kwargs: Keywords = None, *, dynamic: Any = None
) -> ModuleOp:
    """Trace a model on example inputs, and give it as a module whose @main is in `itc` ops.

    The model is an `nn.Module` in eval mode, or an `ExportedProgram`, which needs no examples.
    `dynamic` says which axes vary, as for `itc.compile`. By default none does, except those that
    a program was exported with. The module holds its own copy of the weights.
    """
    wishes: Wishes = {}
    if isinstance(model, Model):
        args, kwargs = example_call(model, args, kwargs)
        if args is not None or kwargs:
            args, kwargs = example_inputs(args, kwargs)
            wishes = wishes_of(dynamic, model, args, kwargs)
    program = import_program(model, args, kwargs, wishes=wishes, copy_weights=True)
    for note in program.notes:
        warnings.warn(note, stacklevel=2)
    return program.module


@collecting_late()
def import_program(
    model: Model,
    args: Any = None,
    kwargs: Keywords = None,
    *,
    wishes: Wishes | None = None,
    copy_weights: bool = False,
) -> ImportedProgram:
    """Without `copy_weights` the module borrows them, so it is good until the model changes."""
    if not wishes:
        return imported(export(model, args, kwargs), Symbols(), copy_weights)
    if not isinstance(model, ExportedProgram):
        require_eval_mode(model)
    return import_varying(model, example_inputs(args, kwargs), wishes, copy_weights)
