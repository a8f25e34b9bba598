"""`itc.compile`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.model import CompiledModel
from itc_mlir.compiler.quantization import Quantization
from itc_mlir.support.errors import InputError, StateError
from itc_mlir.support.files import PathLike

if TYPE_CHECKING:
    from itc_mlir.compiler.pipeline import Passes
    from itc_mlir.transforms.quantization.recipe import RecipeLike


def compile(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    quantize: "RecipeLike | None" = None,
    calibration: Any = None,
    threads: int | None = None,
    target: str | Sequence[str] | None = None,
    verify: bool = True,
    *,
    dynamic: Any = None,
    search: bool = False,
    cache: bool = True,
    dump_dir: PathLike | None = None,
    passes: "Passes | None" = None,
) -> CompiledModel:
    """Compile a PyTorch model, or a module at any stage, to native code. Neither is changed.

    `args` and `kwargs` are an example call of a PyTorch model; a module needs none. With `verify`,
    the example's result is compared with eager PyTorch's, and a difference raises MismatchError.
    `threads` defaults to the CPUs that this process may use, and `target` to the host. With
    `search`, each kernel's tilings are timed on this machine, once, and the fastest is used.

    With several targets, the best one runs and `save` writes them all. Machine code is kept on
    disk for the next compile, unless `cache` is False. `dump_dir` gets each stage as MLIR text.
    `passes`, as for `itc.run_pipeline`, run before ITC's own rewrites.

    `dynamic=True` lets every axis of the inputs vary that the model allows, and a dict such as
    `{"x": {0: "batch"}}`, or what `torch.export` takes as `dynamic_shapes`, names those that must.
    By default the first shape is compiled exactly and a second compiles one general variant.
    `False` compiles a variant for each shape.

    `quantize` is a preset such as "w8a8", a Recipe or a recipe file's path, and `calibration` an
    iterable of real inputs or what `itc.calibrate` gave. The result's `quantization` says how
    closely it follows the float model, and `verify` then checks that float model.
    """
    if quantize is None and calibration is not None:
        raise InputError('calibration data has no use without a preset: add quantize="w8a8"')
    quantization = None if quantize is None else Quantization(quantize, calibration)
    if passes is not None:
        from itc_mlir.compiler.pipeline import resolve_passes

        passes = resolve_passes(passes)
    settings = {"verify": verify, "quantization": quantization, "passes": passes}
    driver = Driver(threads, target, search, cache, dump_dir, **settings)
    # A warm start does without xDSL, so this does not import it to ask.
    if type(model).__module__.startswith("xdsl."):
        from itc_mlir.compiler.modules import compile_module

        return compile_module(model, args, kwargs, driver, dynamic)

    from itc_mlir.pytorch.torch_model import CompiledTorchModel

    with suppress(StateError):
        return CompiledTorchModel(model, args, kwargs, driver, dynamic)
    from itc_mlir.pytorch.stateful import StatefulModel

    return StatefulModel(model, args, kwargs, driver, dynamic, quantize, calibration)
