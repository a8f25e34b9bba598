"""`itc.compile`."""

from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from itc_mlir import storage
from itc_mlir.compiler.builder import Builder, free_unpacked_weights
from itc_mlir.compiler.model import CompiledModel, CompiledModule
from itc_mlir.errors import InputError


def compile(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    threads: int | None = None,
    target: str | None = None,
    verify: bool = True,
) -> CompiledModel:
    """Compile a PyTorch model, or a module at any stage, to native code. Neither is changed.

    `args` and `kwargs` are an example call of a PyTorch model; a module needs none. With `verify`,
    the example's result is compared with eager PyTorch's, and a difference raises MismatchError.
    `threads` defaults to the CPUs that this process may use, and `target` to the host.
    """
    builder = Builder(threads, target)
    if isinstance(model, ModuleOp):
        if kwargs:
            raise InputError("a module's inputs have no names, so it takes no kwargs")
        storage.verify(model)
        executable = builder.build(model.clone())
        free_unpacked_weights(executable)
        return CompiledModule(executable)

    from itc_mlir.compiler.torch_model import CompiledTorchModel

    return CompiledTorchModel(model, args, kwargs, builder, verify)
