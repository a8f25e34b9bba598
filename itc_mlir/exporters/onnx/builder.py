"""Collects the nodes and the initializers of an ONNX graph."""

from collections.abc import Callable, Iterable, Sequence
from functools import singledispatch
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper
from xdsl.ir import Operation

from itc_mlir.dialects.origin import describe
from itc_mlir.dialects.types import BOOL, I8, I16, I32, I64, U8, U16, Array, DType
from itc_mlir.support.errors import UnsupportedError
from itc_mlir.support.sizes import Dim, fold, is_fixed
from itc_mlir.transforms.handover.names import Namespace

Tensor = str

_NARROW = (BOOL, I8, I16, U8, U16)


class OnnxBuilder:
    """What it makes for one op is named after that op, until `rename` names the results."""

    def __init__(self, opset: int, reserved: Iterable[str]) -> None:
        self.opset, self._names = opset, Namespace(reserved)
        self.nodes, self.initializers = list[onnx.NodeProto](), dict[Tensor, Array]()
        self._scope, self._first = "", 0
        self.symbols = dict[str, tuple[Tensor, int, int, int]]()
        """For each, an input, its axis of extent `step * symbol + offset`, and those two."""
        self._sizes = dict[Dim, Tensor]()

    def begin(self, scope: str) -> None:
        self._scope, self._first = scope, len(self.nodes)

    def __call__(self, op_type: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        return self.node(op_type, inputs, 1, **attributes)[0]

    def node(
        self, op_type: str, inputs: Sequence[Tensor], results: int, **attributes: Any
    ) -> list[Tensor]:
        self.require_opset(_first_opset(op_type, self.opset), op_type)
        name = self._names.claim(f"{self._scope}_{op_type}")
        outputs = [self._names.claim(f"{name}_output") for _ in range(results)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def fresh(self, role: str) -> str:
        return self._names.claim(f"{self._scope}_{role}")

    def require_opset(self, least: int, feature: str) -> None:
        if self.opset < least:
            raise UnsupportedError(
                f"{self._scope} needs opset {least} for {feature}, but the opset is {self.opset}"
            )

    def constant(self, values: ArrayLike, dtype: DTypeLike = I64, role: str = "constant") -> Tensor:
        name = self.fresh(role)
        self.initializers[name] = np.asarray(values, dtype)
        return name

    def size(self, dim: Dim) -> Tensor:
        """A scalar."""
        if is_fixed(dim):
            return self.constant(dim)
        if dim not in self._sizes:
            self._sizes[dim] = fold(dim, self._size_of_leaf, self._combined)
        return self._sizes[dim]

    def sizes(self, dims: Sequence[Dim], role: str = "constant") -> Tensor:
        if is_fixed(*dims):
            return self.constant(dims, role=role)
        parts = [self("Unsqueeze", self.size(dim), self.constant([0])) for dim in dims]
        return self("Concat", *parts, axis=0)

    def arange(self, start: Dim, count: Dim) -> Tensor:
        return self("Range", self.size(start), self.size(start + count), self.constant(1))

    def _size_of_leaf(self, leaf: int | str) -> Tensor:
        if not isinstance(leaf, str):
            return self.constant(leaf)
        name, axis, step, offset = self.symbols[leaf]
        size = self("Gather", self("Shape", name), self.constant(axis))
        if (step, offset) == (1, 0):
            return size
        return self("Div", self("Sub", size, self.constant(offset)), self.constant(step))

    def _combined(self, function: str, a: Tensor, b: Tensor) -> Tensor:
        if function == "floordiv":
            return self("Div", self("Sub", a, self("Mod", a, b)), b)
        return self(function.capitalize(), a, b)

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def wide(self, x: Tensor, dtype: DType) -> Tensor:
        """Runtimes have few kernels for narrow integers and booleans."""
        return self.cast(x, I32) if dtype in _NARROW else x

    def narrow(self, x: Tensor, dtype: DType) -> Tensor:
        return self.cast(x, dtype) if dtype in _NARROW else x

    def widened(self, dtype: DType, compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return self.narrow(compute(*(self.wide(x, dtype) for x in inputs)), dtype)

    def rename(self, results: Sequence[Tensor], names: Sequence[Tensor], node: str | None) -> None:
        """Give `results` their final names, and the node that makes the first of them `node`."""
        made = {output for new in self.nodes[self._first :] for output in new.output}
        results = [result if result in made else self("Identity", result) for result in results]
        final = dict(zip(results, names, strict=True))
        for new in self.nodes[self._first :]:
            if node and results[0] in new.output:
                new.name = node
            new.input[:] = [final.get(name, name) for name in new.input]
            new.output[:] = [final.get(name, name) for name in new.output]


@singledispatch
def translate(op: Operation, b: OnnxBuilder, *operands: Tensor) -> Tensor | Sequence[Tensor]:
    """Add the nodes that compute the op's results. The rules register here."""
    raise UnsupportedError(f"{describe(op)} has no form in ONNX")


def _first_opset(op_type: str, opset: int) -> int:
    later = range(opset, onnx.defs.onnx_opset_version() + 1)
    return next(version for version in later if onnx.defs.has(op_type, version))
