"""`itc.compile`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from itc_mlir import storage
from itc_mlir.compiler.driver import Driver, free_unpacked_weights
from itc_mlir.compiler.dump import Dump
from itc_mlir.compiler.model import CompiledModel, CompiledModule
from itc_mlir.compiler.quantizer import Quantizer
from itc_mlir.dialects.module import input_names
from itc_mlir.errors import InputError
from itc_mlir.files import PathLike
from itc_mlir.interpreter import as_array
from itc_mlir.transforms.quantization.recipe import RecipeLike


def compile(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    quantize: RecipeLike | None = None,
    calibration: Any = None,
    threads: int | None = None,
    target: str | Sequence[str] | None = None,
    verify: bool = True,
    *,
    search: bool = False,
    cache: bool = True,
    dump_dir: PathLike | None = None,
) -> CompiledModel:
    """Compile a PyTorch model, or a module at any stage, to native code. Neither is changed.

    `args` and `kwargs` are an example call of a PyTorch model; a module needs none. With `verify`,
    the example's result is compared with eager PyTorch's, and a difference raises MismatchError.
    `threads` defaults to the CPUs that this process may use, and `target` to the host. With
    `search`, each kernel's tilings are timed on this machine, once, and the fastest is used.

    With several targets, the best one runs and `save` writes them all. Machine code is kept on
    disk for the next compile, unless `cache` is False. `dump_dir` gets each stage as MLIR text.

    `quantize` is a preset such as "w8a8", a Recipe or a recipe file's path, and `calibration` an
    iterable of real inputs or what `itc.calibrate` gave. The result's `quantization` says how
    closely it follows the float model, and `verify` then checks that float model.
    """
    if quantize is None and calibration is not None:
        raise InputError('calibration data has no use without a preset: add quantize="w8a8"')
    quantizer = None if quantize is None else Quantizer(quantize, calibration)
    dump = None if dump_dir is None else Dump(Path(dump_dir))
    builder = Driver(threads, target, quantizer=quantizer, search=search, cache=cache, dump=dump)
    if isinstance(model, ModuleOp):
        if kwargs:
            raise InputError("a module's inputs have no names, so it takes no kwargs")
        storage.verify(model)
        example = list(map(as_array, args)) if quantizer and isinstance(args, tuple) else None
        executable = builder.build(model.clone(), example)
        free_unpacked_weights(executable)
        return CompiledModule(executable, input_names(model), quantizer and quantizer.report)

    from itc_mlir.compiler.torch_model import CompiledTorchModel

    return CompiledTorchModel(model, args, kwargs, builder, verify)
