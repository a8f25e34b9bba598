"""`itc.compare`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.analysis.comparing.comparisons import Comparison, OutputComparison, PassComparison
from itc_mlir.analysis.comparing.difference import OutputDifference
from itc_mlir.analysis.comparing.layerwise import Layerwise
from itc_mlir.analysis.comparing.versions import Compiled, Interpreted, Version, version_of
from itc_mlir.analysis.subject import Keywords, example_of, is_data, module_of, read_samples
from itc_mlir.compiler.calibration.entry import quantize as quantize_module
from itc_mlir.compiler.calibration.entry import simplified
from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.made_up import example_specs
from itc_mlir.compiler.model import CompiledModel
from itc_mlir.compiler.pipeline import Passes, resolve_passes
from itc_mlir.dialects import itc
from itc_mlir.dialects.module import input_types
from itc_mlir.dialects.types import Array, dtype_of, shape_of
from itc_mlir.runtime.made_up import made_up_inputs
from itc_mlir.support.errors import ExecutionError, InputError
from itc_mlir.transforms.quantization.layers import find_layers
from itc_mlir.transforms.quantization.recipe import RecipeLike, as_recipe
from itc_mlir.transforms.quantization.samples import Sample
from itc_mlir.transforms.running import name_of, run_pass

_PROBED_SAMPLES = _MADE_UP_SAMPLES = 4
_FLOAT_DB, _QUANTIZED_DB = 60.0, 20.0


def compare(
    model: Any,
    args: Any = None,
    kwargs: Keywords = None,
    quantize: RecipeLike | None = None,
    calibration: Any = None,
    *,
    against: Any = None,
    passes: Passes | None = None,
    native: bool = False,
    data: Any = None,
    min_sqnr: float | None = None,
    threads: int | None = None,
    target: str | None = None,
    dynamic: Any = None,
) -> Comparison:
    """Run a model and another version of it on `data`, and find where they start to differ.

    `model` is the reference: a PyTorch model, which runs eagerly, or a module at any stage. The
    other version starts as `against`, which may also be a compiled model, or else as the model's
    own import. It is then changed by `quantize` and by `passes`, with a check after each pass, and
    runs in the interpreter or, with `native`, as machine code.

    `data` is an iterable of inputs: by default the calibration data, or else the example, or for
    a module without one, made-up inputs. It also calibrates a recipe that needs that and has no
    `calibration`. The result has `passed` if every output keeps `min_sqnr`: by default 60 dB, or
    20 if quantized. With `dynamic`, as for `itc.compile`, the samples may differ in shape.
    """
    _check_options(quantize, calibration, against, passes, min_sqnr)
    if dynamic is None and isinstance(against, CompiledModel) and against.executable.program.axes:
        dynamic = True
    module, builder = module_of(model, args, kwargs, dynamic), Driver(threads, target, cache=False)
    if (
        data is None
        and isinstance(model, ModuleOp)
        and args is None
        and not kwargs
        and not is_data(calibration)
    ):
        run = reference_version(model, args, kwargs, module, builder).outputs
        specs = example_specs(module)
        data = [made_up_inputs(specs, lambda *x: run(x), seed) for seed in range(_MADE_UP_SAMPLES)]
    if data is None:
        data = calibration if is_data(calibration) else [example_of(model, args, kwargs)]
    calibrates_on_data = calibration is data or (calibration is None and quantize is not None)
    if isinstance(data, Iterator) and (calibrates_on_data or passes is not None):
        data = list(data)
    steps = tuple[PassComparison, ...]()
    if isinstance(against, CompiledModel):
        candidate = Compiled(against.executable)
        least = _threshold(min_sqnr, any(step.integer for step in against.executable.program.steps))
    else:
        other = module.clone() if against is None else module_of(against, args, kwargs, dynamic)
        _require_same_inputs(module, other)
        if isinstance(given := model if against is None else against, ModuleOp):
            other = given.clone()  # Passes see the ops as the user wrote them.
        if quantize is not None:
            if calibrates_on_data and (
                calibration is not None or _needs_calibration(other, quantize)
            ):
                calibration = data
            quantize_module(other, quantize, calibration, threads=threads, cache=False)
        least = _threshold(min_sqnr, _is_quantized(other))
        if passes is not None:
            steps, other = _check_passes(other, passes, read_samples(module, data), builder, least)
        candidate = version_of(other, builder, native)
    reference = reference_version(model, args, kwargs, module, builder)
    return replace(_compare(reference, candidate, read_samples(module, data), least), passes=steps)


def _needs_calibration(module: ModuleOp, recipe: RecipeLike) -> bool:
    settings = map(as_recipe(recipe).settings_of, find_layers(simplified(module)))
    return not all(one.float or one.is_dynamic for one in settings)


def _threshold(min_sqnr: float | None, is_quantized: bool) -> float:
    return (_QUANTIZED_DB if is_quantized else _FLOAT_DB) if min_sqnr is None else min_sqnr


def reference_version(
    model: Any, args: Any, kwargs: Keywords, module: ModuleOp, builder: Driver
) -> Version:
    if isinstance(model, ModuleOp):
        return version_of(module.clone(), builder)

    from itc_mlir.analysis.comparing.eager import Eager

    return Eager(model, args, kwargs, module.clone())


def _check_options(
    quantize: Any, calibration: Any, against: Any, passes: Any, min_sqnr: Any
) -> None:
    if quantize is None and calibration is not None:
        raise InputError('calibration data has no use without quantize="w8a8"; did you mean data=?')
    if isinstance(against, CompiledModel) and (quantize is not None or passes is not None):
        raise InputError("a compiled model can be neither quantized nor given to passes")
    if min_sqnr is not None and (not isinstance(min_sqnr, int | float) or math.isnan(min_sqnr)):
        raise InputError(f"min_sqnr must be a number of decibels, not {min_sqnr!r}")


def _require_same_inputs(reference: ModuleOp, candidate: ModuleOp) -> None:
    ours, theirs = (
        ", ".join(f"{dtype_of(type_)}{[*shape_of(type_)]}" for type_ in input_types(module))
        for module in (reference, candidate)
    )
    if ours != theirs:
        raise InputError(f"one version takes {ours or 'nothing'}, and the other {theirs}")


def _is_quantized(module: ModuleOp) -> bool:
    """Detect quantization by its ops or by integer weights, which remain at every stage."""
    return any(
        isinstance(op, itc.ScaledOp)
        or (
            isinstance(op, itc.ParameterOp)
            and "int" in op.array.dtype.name
            and op.array.itemsize == 1
        )
        for op in module.walk()
    )


def _compare(
    reference: Version, candidate: Version, samples: Iterable[Sample], min_sqnr: float
) -> Comparison:
    layerwise, difference, count = None, OutputDifference(), 0
    for count, sample in enumerate(samples, 1):
        if count == 1 and isinstance(reference, Interpreted) and isinstance(candidate, Interpreted):
            layerwise = Layerwise(reference, candidate, sample, _PROBED_SAMPLES)
        if layerwise:
            expected, got = layerwise.add(sample)
        else:
            expected, got = reference.outputs(sample), candidate.outputs(sample)
        if _shapes(expected) != _shapes(got):
            raise InputError(f"one version gives {_shapes(expected)}, the other {_shapes(got)}")
        difference.add(expected, got)
    outputs = tuple(OutputComparison(p.sqnr, p.largest, p.cosine) for p in difference.parts)
    return Comparison(outputs, layerwise.layers() if layerwise else (), count, min_sqnr)


def _check_passes(
    module: ModuleOp, passes: Passes, samples: Iterable[Sample], builder: Driver, min_sqnr: float
) -> tuple[tuple[PassComparison, ...], ModuleOp]:
    """Each pass's change, and the module after the first faulty pass, or else after the last."""
    steps, stages = resolve_passes(passes), [module]
    names = [*map(name_of, steps)]
    for step in steps:
        stages.append(stages[-1].clone())
        run_pass(stages[-1], step, verified=True)
    first, *later = (version_of(stage.clone(), builder) for stage in stages)
    differences = [OutputDifference() for _ in steps]
    for sample in samples:
        before = first.outputs(sample)
        for name, version, difference in zip(names, later, differences, strict=True):
            after = _outputs_after(name, version, sample, before)
            difference.add(before, after)
            before = after
    # Integers are right or wrong, however large they are.
    is_exact = not any(map(_is_quantized, stages))
    are_wrong = (is_exact and any(x.has_wrong_integers for x in one.parts) for one in differences)
    figures = (
        min(one.sqnr, 0) if wrong else one.sqnr
        for one, wrong in zip(differences, are_wrong, strict=True)
    )
    found = tuple(map(PassComparison, names, figures))
    faulty = (stage for stage, one in zip(stages[1:], found, strict=True) if one.sqnr < min_sqnr)
    return found, next(faulty, stages[-1])


def _outputs_after(
    name: str, version: Version, sample: Sample, before: Sequence[Array]
) -> Sequence[Array]:
    try:
        after = version.outputs(sample)
    except (ExecutionError, InputError) as error:
        raise ExecutionError(f"the model fails after pass {name}: {error}") from error
    if _shapes(after) != _shapes(before):
        raise ExecutionError(f"pass {name} turned outputs {_shapes(before)} into {_shapes(after)}")
    return after


def _shapes(outputs: Sequence[Array]) -> list[list[int]]:
    return [list(array.shape) for array in outputs]
