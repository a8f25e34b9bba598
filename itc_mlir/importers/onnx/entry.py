"""`itc.import_onnx`."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import onnx
from onnx import helper
from xdsl.dialects.builtin import ModuleOp, UnitAttr

from itc_mlir.dialects import itc
from itc_mlir.dialects.module import IS_RANDOM, RUNTIME_ROUNDS, main_function
from itc_mlir.dialects.origin import Origin
from itc_mlir.dialects.types import I64, Shape, tensor_type
from itc_mlir.dialects.varying import state_axes
from itc_mlir.importers.graph.assumptions import Assumptions
from itc_mlir.importers.graph.modules import as_module
from itc_mlir.importers.graph.refusals import Refusal, refuse_if, unsupported
from itc_mlir.importers.graph.values import GraphBuilder
from itc_mlir.importers.onnx.input_axes import InputAxes
from itc_mlir.importers.onnx.model_file import ModelFile, read_model
from itc_mlir.importers.onnx.registry import (
    Session,
    StartAgain,
    Tensors,
    dtype_for,
    supported,
    widened,
)
from itc_mlir.importers.onnx.scopes import Scope
from itc_mlir.importers.onnx.shapes import SizeIsSettled
from itc_mlir.importers.provenance import note_source
from itc_mlir.runtime.signature import in_order
from itc_mlir.support.collector import collecting_late
from itc_mlir.support.errors import InputError, UnsupportedError
from itc_mlir.support.files import PathLike
from itc_mlir.support.sizes import (
    Axes,
    bind,
    is_fixed,
)
from itc_mlir.transforms.quantization.integers import float_layers

_MOST_LISTED = 5


@collecting_late()
def import_onnx(
    path: PathLike,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool | None = None,
    seed: int | str = 0,
) -> ModuleOp:
    """Read an ONNX file as a module whose @main is in `itc` ops.

    The axes that the file leaves open vary, unless `dynamic` is False. `args` and `kwargs` are an
    example call, by position and by the inputs' names. Kernels are tuned for its sizes, and an axis
    that cannot vary is fixed at them. `seed` is that of the file's random ops. A string is the name
    of a further, last input, an int64 scalar through which each call gives its own seed.
    """
    if dynamic not in (None, False, True):
        raise InputError("the file says which axes vary, so dynamic must be True or False")
    model = read_model(path)
    args = () if args is None else args if isinstance(args, tuple | list) else (args,)
    if isinstance(seed, str):
        if (
            not seed
            or seed in model.weights
            or any(seed in node.output for node in model.graph.node)
            or any(seed == one.name for one in model.inputs)
        ):
            raise InputError(f"the seed needs a name that the file does not use, not {seed!r}")
        model.inputs.append(helper.make_tensor_value_info(seed, onnx.TensorProto.INT64, []))
    elif not isinstance(seed, Integral) or not -(1 << 63) <= int(seed) < 1 << 63:
        raise InputError(f"the seed must be a 64-bit integer or an input's name, not {seed!r}")
    names = [one.name for one in model.inputs]
    example = (
        [_shape_of(x) for x in in_order(names, args, kwargs or {})] if args or kwargs else None
    )
    axes = InputAxes(model, example)
    if dynamic is False and axes.sizes and not example:
        raise InputError(f"dynamic=False needs an example, for the size of {min(axes.sizes)}")
    for name in [*axes.sizes] if dynamic is False else ():
        axes.settle(name, axes.sizes[name])
    module = _imported(model, axes, seed)
    if any(isinstance(op, itc.ScaledOp) for op in module.walk()):
        _report(float_layers(module))
    note_source(module, [Path(path), *model.external_files])
    return module


def _shape_of(array: Any) -> Shape:
    if isinstance(array, Integral):
        return ()
    if not hasattr(array, "shape"):
        raise InputError(f"an example input must be an array, not {type(array).__name__}")
    return tuple(array.shape)


def _imported(model: ModelFile, axes: InputAxes, seed: int | str) -> ModuleOp:
    """Starts again whenever it learns something about an axis or a branch."""
    decided = set[Hashable]()
    while True:
        builder = GraphBuilder(Assumptions(axes.sizes))
        session = Session(builder.constant(0 if isinstance(seed, str) else seed, I64), decided)
        scope = Scope(builder, model.functions, model.opset, session)
        try:
            _define_inputs(scope, model, axes)
            session.seed = scope.values[seed] if isinstance(seed, str) else session.seed
            scope.run(model.graph.node)
        except SizeIsSettled as found:
            name, size = found.name, found.size
            # The usual size may have been too large, as for a short table of positions.
            if not axes.example and is_fixed(size) and 1 < size < axes.sizes[name]:
                axes.sizes[name] = size
            else:
                axes.settle(name, size)
            continue
        except StartAgain:
            continue
        if not (scope.pinned and axes.example):
            module = _finished(scope, model, axes)
            if not axes.allow_empty_pasts(module):
                return module
        for name in sorted(scope.pinned):
            causes = (r for r in scope.refusals if name in r.reason.split())
            node = next((f"{r.op} {r.origin}" for r in causes), "a node")
            warnings.warn(f"the axis {name} is fixed at {axes.sizes[name]} by {node}", stacklevel=4)
            axes.settle(name, axes.sizes[name])


def _define_inputs(scope: Scope, model: ModelFile, axes: InputAxes) -> None:
    builder, types = scope.builder, {one.name: one.type for one in model.inputs}
    shapes = dict(zip(axes.names, axes.shapes, strict=True))
    for name in (*types, *model.weights):
        builder.origin = Origin("")
        try:
            if name in model.weights:
                supported(model.weights[name].dtype)
                value = builder.parameter(name, model.weights[name])
            else:
                value = builder.argument(tensor_type(shapes[name], _dtype(types[name])))
            scope.values[name] = widened(value)
        except UnsupportedError as error:
            kind = "weight" if name in model.weights else "input"
            scope.refusals.append(Refusal(kind, Origin(name), str(error)))


def _dtype(type_: onnx.TypeProto) -> Any:
    if not type_.HasField("tensor_type"):
        raise UnsupportedError("only plain tensors are supported")
    return dtype_for(type_.tensor_type.elem_type)


def _finished(scope: Scope, model: ModelFile, axes: InputAxes) -> ModuleOp:
    outputs = []
    for output in model.graph.output:
        scope.builder.origin = Origin("")
        try:
            refuse_if(
                isinstance(value := scope.values.get(output.name), Tensors), "it is a sequence"
            )
            if value:
                outputs.append(value.cast(_dtype(output.type)) if value.is_float else value)
        except UnsupportedError as error:
            scope.refusals.append(Refusal("output", Origin(output.name), str(error)))
    if scope.refusals:
        hints = ["hint: give example inputs, whose sizes ITC can fix"] * bool(scope.pinned)
        raise unsupported(scope.refusals, *hints)
    module = as_module(scope.builder.block, axes.names, outputs)
    symbols = scope.builder.symbols
    accepted = Axes(axes.sizes).requiring(symbols.margins)
    if axes.example:
        bind(accepted, axes.shapes, axes.usable_example, axes.names)
    marks = {IS_RANDOM: scope.session.draws, RUNTIME_ROUNDS: scope.session.runtime_rounds}
    main_function(module).attributes |= {name: UnitAttr() for name in marks if marks[name]}
    state_axes(main_function(module), accepted)
    return module


def _report(layers: Sequence[str]) -> None:
    if layers:
        more = f"; and {len(layers) - _MOST_LISTED} more" * (len(layers) > _MOST_LISTED)
        listed = "; ".join(layers[:_MOST_LISTED]) + more
        warnings.warn(f"the file is quantized, but these stay in float: {listed}", stacklevel=4)
