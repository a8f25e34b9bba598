"""`itc.compile`."""

from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from itc_mlir import storage
from itc_mlir.compiler.builder import Builder, free_unpacked_weights
from itc_mlir.compiler.model import CompiledModel, CompiledModule
from itc_mlir.compiler.quantizer import Quantizer
from itc_mlir.errors import InputError
from itc_mlir.interpreter import as_array
from itc_mlir.transforms.quantization.recipe import RecipeLike


def compile(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    quantize: RecipeLike | None = None,
    calibration: Any = None,
    threads: int | None = None,
    target: str | None = None,
    verify: bool = True,
    *,
    search: bool = False,
) -> CompiledModel:
    """Compile a PyTorch model, or a module at any stage, to native code. Neither is changed.

    `args` and `kwargs` are an example call of a PyTorch model; a module needs none. With `verify`,
    the example's result is compared with eager PyTorch's, and a difference raises MismatchError.
    `threads` defaults to the CPUs that this process may use, and `target` to the host. With
    `search`, each kernel's tilings are timed on this machine, once, and the fastest is used.

    `quantize` is a preset such as "w8a8", a Recipe or a recipe file's path, and `calibration` an
    iterable of real inputs or what `itc.calibrate` gave. The result's `quantization` says how
    closely it follows the float model, and `verify` then checks that float model.
    """
    if quantize is None and calibration is not None:
        raise InputError('calibration data has no use without a preset: add quantize="w8a8"')
    quantizer = None if quantize is None else Quantizer(quantize, calibration)
    builder = Builder(threads, target, quantizer=quantizer, search=search)
    if isinstance(model, ModuleOp):
        if kwargs:
            raise InputError("a module's inputs have no names, so it takes no kwargs")
        storage.verify(model)
        example = list(map(as_array, args)) if quantizer and isinstance(args, tuple) else None
        executable = builder.build(model.clone(), example)
        free_unpacked_weights(executable)
        return CompiledModule(executable, quantizer and quantizer.report)

    from itc_mlir.compiler.torch_model import CompiledTorchModel

    return CompiledTorchModel(model, args, kwargs, builder, verify)
