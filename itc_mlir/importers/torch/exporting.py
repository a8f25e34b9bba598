"""From a model and example inputs to an exported program that has no side effects."""

import inspect
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec

from itc_mlir.importers.torch.copying import snapshot
from itc_mlir.importers.torch.dynamic import Axis
from itc_mlir.importers.torch.examples import example_inputs, require_eval_mode
from itc_mlir.importers.torch.isolation import isolated, refuse_history
from itc_mlir.importers.torch.loops import KeepLoops
from itc_mlir.importers.torch.masks import MasksAsIndices
from itc_mlir.importers.torch.mutation import copied_from, direct_writers, functionalized
from itc_mlir.importers.torch.private import pytree
from itc_mlir.importers.torch.provenance import users_line
from itc_mlir.importers.torch.quiet import quiet
from itc_mlir.importers.torch.settings import Settings, fold, settings_of
from itc_mlir.importers.torch.shortcuts import shape_shortcuts
from itc_mlir.support.errors import InputError, ItcError, StateError, UnsupportedError, summary
from itc_mlir.support.forking import COMPILING

Model = torch.nn.Module | ExportedProgram
Keywords = Mapping[str, Any] | None

_USUAL_HINT = (
    'if the model runs on these inputs, torch.compile(model, backend="itc") leaves to PyTorch '
    "what cannot be traced"
)
_WRITTEN = {OutputKind.USER_INPUT_MUTATION: "input", OutputKind.PARAMETER_MUTATION: "parameter"}
_DATA_HINT = 'torch.compile(model, backend="itc") leaves branches on data to PyTorch'
_STATE_HINT = (
    "itc.compile follows writes to inputs and buffers; for a module, write to a clone(), and "
    "return any new state as a result"
)


def export(model: Model, args: Any, kwargs: Keywords) -> ExportedProgram:
    """A static one."""
    if isinstance(model, ExportedProgram):
        return _specialized(model, args, kwargs)
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"the model must be a torch.nn.Module or an ExportedProgram, not {type(model).__name__}"
        )
    require_eval_mode(model)
    return _trace(model, *example_inputs(args, kwargs))


def trace(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Keywords,
    varying: Iterable[Axis],
    ties: Iterable[tuple[Axis, Axis]] = (),
) -> ExportedProgram:
    """Those axes get symbols, unless the model fixes them. Each pair of `ties` gets one symbol."""
    tensors = [
        leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)
    ]
    shapes = torch.export.ShapesCollection()
    for number, axes in groupby(sorted(varying), itemgetter(0)):
        shapes[tensors[number]] = {axis: torch.export.Dim.AUTO for _, axis in axes}
    if pairs := [*ties]:

        def tie(_: Any, *call: Any) -> None:
            fakes = [x for x in pytree.tree_leaves(call) if isinstance(x, torch.Tensor)]
            for (number, axis), (other, its_axis) in pairs:
                torch._check(fakes[number].shape[axis] == fakes[other].shape[its_axis])

        (model := snapshot(model)).register_forward_pre_hook(tie, with_kwargs=True, prepend=True)
    with shape_shortcuts():
        return _trace(model, args, kwargs, shapes)


def _without_writes(program: ExportedProgram) -> ExportedProgram:
    with reporting_failures():
        functional = functionalized(program)
    if written := _writes(functional):
        names = " and its ".join(f"{_WRITTEN.get(s.kind, 'state')} {s.target!r}" for s in written)
        by = f" with {', '.join(ops)}" if (ops := direct_writers(program)) else ""
        is_weight = any(spec.kind == OutputKind.PARAMETER_MUTATION for spec in written)
        raise (UnsupportedError if is_weight else StateError)(
            f"the model writes to its {names}{by}\nhint: {_STATE_HINT}"
        )
    return functional


def _specialized(program: ExportedProgram, args: Any, kwargs: Keywords) -> ExportedProgram:
    """The program itself if it is static and fits the inputs, or else a new trace of it."""
    inputs = program.graph.find_nodes(op="placeholder")
    traced = [node.meta.get("val") for node in inputs]
    is_static = not any(map(_is_symbolic, traced))
    if args is None and not kwargs:
        if is_static:
            return _without_writes(program)
        if program.example_inputs is None:
            raise InputError("the program has dynamic shapes and no example inputs: pass some")
        args, kwargs = program.example_inputs
    examples = example_inputs(args, kwargs)
    leaves, spec = pytree.tree_flatten(examples)
    if spec == program.call_spec.in_spec:
        given, expected = map(_described, (leaves, traced[len(traced) - len(leaves) :]))
        if is_static and given != expected:
            raise InputError(f"the program was exported for {expected}, but was given {given}")
        if is_static:
            return _without_writes(program)
    return _trace(program.module(), *examples)


def _is_symbolic(value: Any) -> bool:
    numbers = value.shape if isinstance(value, torch.Tensor) else [value]
    return any(isinstance(number, torch.SymInt) for number in numbers)


def _described(leaves: list[Any]) -> str:
    return ", ".join(
        f"{leaf.dtype}{[*leaf.shape]}" if isinstance(leaf, torch.Tensor) else repr(leaf)
        for leaf in leaves
    )


def _trace(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: Keywords, shapes: Any = None
) -> ExportedProgram:
    try:
        return _trace_with(model, args, kwargs, shapes, {})
    except UnsupportedError as error:
        if _DATA_HINT not in str(error) or not (settings := settings_of(model, args, kwargs or {})):
            raise
    return _trace_with(model, args, kwargs, shapes, settings)


def _trace_with(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: Keywords, shapes: Any, settings: Settings
) -> ExportedProgram:
    with (
        COMPILING,
        reporting_failures(),
        torch.no_grad(),
        isolated(model) as twin,
        KeepLoops(),
        MasksAsIndices(),
    ):
        _name_keywords(twin.model, kwargs or {})
        if settings:
            fold(twin.model, settings)
        program = torch.export.export(twin.model, args, kwargs, dynamic_shapes=shapes, strict=False)
    # Any run would change a parameter that the model writes to, since its copies share those.
    if twin.changed and not _writes_a_parameter(program):
        refuse_history(model, args, kwargs)
    return _without_writes(program)


def _name_keywords(model: torch.nn.Module, keywords: Iterable[str]) -> None:
    """Export fails on dynamic shapes if any argument goes to `**kwargs`."""
    forward, signature = model.forward, inspect.signature(model.forward)
    named = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
    extra = [name for name in keywords if name not in signature.parameters and name.isidentifier()]
    if extra and len(named) < len(signature.parameters):

        def spelled_out(*args: Any, **kwargs: Any) -> Any:
            return forward(*args, **kwargs)

        added = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in extra)
        vars(spelled_out)["__signature__"] = signature.replace(parameters=[*named, *added])
        model.forward = spelled_out


def _writes_a_parameter(program: ExportedProgram) -> bool:
    with suppress(UnsupportedError), reporting_failures():
        return any(
            s.kind == OutputKind.PARAMETER_MUTATION for s in _writes(functionalized(program))
        )
    return False


@contextmanager
def reporting_failures() -> Iterator[None]:
    """Turn whatever tracing raises into one short error, in place of PyTorch's pages of logs."""
    try:
        with quiet():
            yield
    except ItcError:
        raise
    except Exception as error:
        if "transformers.cache_utils" in str(error):
            raise UnsupportedError(
                "the model takes or returns a key-value cache, which cannot be traced\n"
                'hint: pass use_cache=False, as in kwargs={"use_cache": False}, or see '
                "itc.compile_llm"
            ) from error
        if " is mutated" in str(error):
            raise StateError(f"{summary(error)}\nhint: {_STATE_HINT}") from error
        file, line = users_line("".join(traceback.format_tb(error.__traceback__)))
        place = f" at {file}:{line}" if file else ""
        hint = _DATA_HINT if "data-dependent" in str(error) else _USUAL_HINT
        raise UnsupportedError(
            f"torch.export cannot trace {_failed_call(error)}{place}: {summary(error)}\n"
            f"hint: {hint}"
        ) from error


def _failed_call(error: Exception) -> str:
    """The outermost PyTorch function that the error passed through."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "__torch_function__" and "func" in frame.f_locals:
            function = frame.f_locals["func"]
            return torch.overrides.resolve_name(function) or function.__name__
    return "the model"


def _writes(program: ExportedProgram) -> list[OutputSpec]:
    """The inputs and state that a functional program changes."""
    signature = program.graph_signature
    targets = {spec.arg.name: spec.target or spec.arg.name for spec in signature.input_specs}
    results: Any = program.graph.output_node().args[0]
    return [
        spec
        for spec, result in zip(signature.output_specs, results, strict=True)
        if spec.kind.name.endswith("_MUTATION")
        and targets.get(copied_from(result).name) != spec.target
    ]
