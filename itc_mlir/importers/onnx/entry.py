"""`itc.import_onnx`."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from xdsl.dialects.builtin import ModuleOp

from itc_mlir.dialects import itc
from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.origin import Origin
from itc_mlir.dialects.types import Shape, tensor_type
from itc_mlir.dialects.varying import state_axes
from itc_mlir.importers.graph.assumptions import Assumptions
from itc_mlir.importers.graph.modules import as_module
from itc_mlir.importers.graph.refusals import Refusal, unsupported
from itc_mlir.importers.graph.values import GraphBuilder
from itc_mlir.importers.onnx.model_file import ModelFile, read_model
from itc_mlir.importers.onnx.registry import dtype_for, supported, widened
from itc_mlir.importers.onnx.scopes import Scope
from itc_mlir.importers.onnx.shapes import SizeIsSettled
from itc_mlir.importers.provenance import note_source
from itc_mlir.runtime.signature import in_order
from itc_mlir.support.collector import collecting_late
from itc_mlir.support.errors import InputError, UnsupportedError
from itc_mlir.support.files import PathLike
from itc_mlir.support.sizes import (
    Axes,
    Dim,
    bind,
    is_fixed,
    is_from_data,
    is_name,
    may_be,
    substitute,
    symbol,
)
from itc_mlir.transforms.quantization.integers import float_layers

_USUAL_LENGTH, _USUAL_SIDE = 128, 224
_MOST_LISTED = 5


@collecting_late()
def import_onnx(
    path: PathLike,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool | None = None,
) -> ModuleOp:
    """Read an ONNX file as a module whose @main is in `itc` ops.

    The axes that the file leaves open vary, unless `dynamic` is False. `args` and `kwargs` are an
    example call, by position and by the inputs' names. Kernels are tuned for its sizes, and an axis
    that cannot vary is fixed at them.
    """
    if dynamic not in (None, False, True):
        raise InputError("the file says which axes vary, so dynamic must be True or False")
    model = read_model(path)
    args = () if args is None else args if isinstance(args, tuple | list) else (args,)
    names = [one.name for one in model.inputs]
    example = (
        [_shape_of(x) for x in in_order(names, args, kwargs or {})] if args or kwargs else None
    )
    axes = _InputAxes(model.inputs, example)
    if dynamic is False and axes.sizes and not example:
        raise InputError(f"dynamic=False needs an example, for the size of {min(axes.sizes)}")
    for name in [*axes.sizes] if dynamic is False else ():
        axes.settle(name, axes.sizes[name])
    module = _imported(model, axes)
    if any(isinstance(op, itc.ScaledOp) for op in module.walk()):
        _report(float_layers(module))
    note_source(module, [Path(path), *model.external_files])
    return module


def _shape_of(array: Any) -> Shape:
    if not hasattr(array, "shape"):
        raise InputError(f"an example input must be an array, not {type(array).__name__}")
    return tuple(array.shape)


class _InputAxes:
    def __init__(self, inputs: Sequence[onnx.ValueInfoProto], example: list[Shape] | None) -> None:
        self.names, self.example = [one.name for one in inputs], example
        self.sizes = dict[str, int]()
        """Each symbol's size in the example, or else a usual one."""
        self._stated = {dim.dim_param for one in inputs for dim in one.type.tensor_type.shape.dim}
        self.shapes = [self._shape(number, one) for number, one in enumerate(inputs)]
        for name, given, shape in zip(self.names, example or (), self.shapes, strict=False):
            if not may_be(given, shape):
                raise InputError(f"input {name} must have the shape {[*shape]}, not {[*given]}")

    def _shape(self, number: int, input: onnx.ValueInfoProto) -> Shape:
        dims, shape = input.type.tensor_type.shape.dim, list[Dim]()
        for axis, dim in enumerate(dims):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
                continue
            name = dim.dim_param
            if not is_name(name) or is_from_data(name):
                name = re.sub(r"\W|^(?=\d|$)", "_", input.name, flags=re.ASCII)[:40] + f"_{axis}"
                while name in self._stated or name in self.sizes:
                    name += "_"
            usual = 1 if not axis else _USUAL_SIDE if len(dims) == 4 else _USUAL_LENGTH
            given = self.example[number][axis : axis + 1] if self.example else ()
            self.sizes.setdefault(name, max(1, *given, *[] if given else [usual]))
            shape.append(symbol(name))
        return tuple(shape)

    def settle(self, name: str, size: Dim) -> None:
        del self.sizes[name]
        self.shapes = [tuple(substitute(n, {name: size}) for n in shape) for shape in self.shapes]


def _imported(model: ModelFile, axes: _InputAxes) -> ModuleOp:
    """Starts again whenever it learns something about an axis."""
    while True:
        scope = Scope(GraphBuilder(Assumptions(axes.sizes)), model.functions, model.opset)
        try:
            _define_inputs(scope, model, axes)
            scope.run(model.graph.node)
        except SizeIsSettled as found:
            name, size = found.name, found.size
            # The usual size may have been too large, as for a short table of positions.
            if not axes.example and is_fixed(size) and 1 < size < axes.sizes[name]:
                axes.sizes[name] = size
            else:
                axes.settle(name, size)
            continue
        if not (scope.pinned and axes.example):
            return _finished(scope, model, axes)
        for name in sorted(scope.pinned):
            causes = (r for r in scope.refusals if name in r.reason.split())
            node = next((f"{r.op} {r.origin}" for r in causes), "a node")
            warnings.warn(f"the axis {name} is fixed at {axes.sizes[name]} by {node}", stacklevel=4)
            axes.settle(name, axes.sizes[name])


def _define_inputs(scope: Scope, model: ModelFile, axes: _InputAxes) -> None:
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


def _finished(scope: Scope, model: ModelFile, axes: _InputAxes) -> ModuleOp:
    outputs = []
    for output in model.graph.output:
        scope.builder.origin = Origin("")
        try:
            if value := scope.values.get(output.name):
                outputs.append(value.cast(_dtype(output.type)) if value.is_float else value)
        except UnsupportedError as error:
            scope.refusals.append(Refusal("output", Origin(output.name), str(error)))
    if scope.refusals:
        hints = ["hint: give example inputs, whose sizes ITC can fix"] * bool(scope.pinned)
        raise unsupported(scope.refusals, *hints)
    module = as_module(scope.builder.block, axes.names, outputs)
    accepted = Axes(axes.sizes).requiring(scope.builder.symbols.margins)
    if axes.example:
        bind(accepted, axes.shapes, axes.example, axes.names)
    state_axes(main_function(module), accepted)
    return module


def _report(layers: Sequence[str]) -> None:
    if layers:
        more = f"; and {len(layers) - _MOST_LISTED} more" * (len(layers) > _MOST_LISTED)
        listed = "; ".join(layers[:_MOST_LISTED]) + more
        warnings.warn(f"the file is quantized, but these stay in float: {listed}", stacklevel=4)
