"""The shapes of a file's inputs, as they are known so far."""

import re
from collections.abc import Sequence

import onnx
from xdsl.dialects.builtin import ModuleOp, TensorType

from itc_mlir.dialects import itc
from itc_mlir.dialects.module import main_function
from itc_mlir.dialects.strided import ViewOp
from itc_mlir.dialects.types import Shape, shape_of
from itc_mlir.importers.onnx.model_file import ModelFile
from itc_mlir.support.errors import InputError
from itc_mlir.support.sizes import (
    OR_ZERO,
    Dim,
    is_from_data,
    is_name,
    is_room,
    may_be,
    substitute,
    symbol,
    symbols_in,
)

_USUAL_LENGTH, _USUAL_SIDE = 128, 224
_ONLY_MOVES = ViewOp | itc.CastOp | itc.GatherOp


class InputAxes:
    def __init__(self, model: ModelFile, example: list[Shape] | None) -> None:
        self.names, self.example = [one.name for one in model.inputs], example
        self.sizes = dict[str, int]()
        """Each symbol's size in the example, or else a usual one."""
        stated = [[_stated(dim) for dim in x.type.tensor_type.shape.dim] for x in model.inputs]
        self._taken = {dim for dims in stated for dim in dims}
        self._symbols = dict[tuple[str, int | None], str]()
        """By the file's name and the example's size, since a file may use one name for two."""
        self.shapes = list[Shape]()
        for number, (name, dims) in enumerate(zip(self.names, stated, strict=True)):
            if name in model.unranked and not example:
                raise InputError(f"input {name} states no shape, so it needs an example")
            given = example[number] if example else None
            self.shapes.append(
                self._shape(
                    name, [""] * len(given or ()) if name in model.unranked else dims, given
                )
            )
            if given is not None and not may_be(given, self.shapes[-1]):
                raise InputError(
                    f"input {name} must have the shape {[*self.shapes[-1]]}, not {[*given]}"
                )
        self._has_looked_for_pasts = False

    def _shape(self, input: str, dims: Sequence[int | str], given: Shape | None) -> Shape:
        shape = list[Dim]()
        for axis, dim in enumerate(dims):
            if isinstance(dim, int):
                shape.append(dim)
                continue
            size = given[axis] if given and axis < len(given) else None
            if not dim or (dim, size) not in self._symbols:
                name = dim
                if (
                    not is_name(dim + OR_ZERO)
                    or not is_name(dim)
                    or is_from_data(dim)
                    or is_room(dim)
                    or dim in self.sizes
                ):
                    name = re.sub(r"\W|^(?=\d|$)", "_", input, flags=re.ASCII)[:40] + f"_{axis}"
                    while name in self._taken or name in self.sizes or name.endswith(OR_ZERO):
                        name += "_"
                is_image = len(dims) == 4 and not any(isinstance(n, int) for n in dims[2:])
                usual = 1 if not axis else _USUAL_SIDE if is_image else _USUAL_LENGTH
                self._symbols[dim, size], self.sizes[name] = (
                    name,
                    usual if size is None else max(1, size),
                )
            shape.append(symbol(self._symbols[dim, size]))
        return tuple(shape)

    @property
    def usable_example(self) -> list[Shape]:
        """Until it is known which axes may be empty, the example's own cannot be checked."""
        assert self.example is not None
        if self._has_looked_for_pasts or all(map(all, self.example)):
            return self.example
        return [tuple(substitute(n, self.sizes) for n in shape) for shape in self.shapes]

    def settle(self, name: str, size: Dim) -> None:
        del self.sizes[name]
        self.shapes = [tuple(substitute(n, {name: size}) for n in shape) for shape in self.shapes]

    def allow_empty_pasts(self, module: ModuleOp) -> bool:
        """Let an axis be empty if nothing is computed on it before it is joined to another.

        Whether any has changed. All other axes keep the faster code that needs no such case.
        """
        if self._has_looked_for_pasts:
            return False
        self._has_looked_for_pasts, joined, computed = True, set[str](), set[str]()
        for op in main_function(module).walk():
            if isinstance(op, itc.ConcatOp):
                joined |= symbols_in(*(shape_of(x)[op.axis.value.data] for x in op.inputs))
            if not isinstance(op, _ONLY_MOVES):
                shapes = (shape_of(x) for x in op.results if isinstance(x.type, TensorType))
                for extent in {n for shape in shapes for n in shape}:
                    computed.update(name for name in symbols_in(extent) if _vanishes(extent, name))
        pasts = [
            name for name in self.sizes if name in joined - computed and not name.endswith(OR_ZERO)
        ]
        for name in pasts:
            self.sizes[name + OR_ZERO] = self.sizes[name]
            self.settle(name, symbol(name + OR_ZERO))
        return bool(pasts) or not all(map(all, self.example or ()))


def _stated(dim: onnx.TensorShapeProto.Dimension) -> int | str:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param


def _vanishes(extent: Dim, name: str) -> bool:
    try:
        return substitute(extent, {name: 0}) == 0
    except ZeroDivisionError:
        return True
