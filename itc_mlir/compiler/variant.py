"""A PyTorch model's native code for one set of input shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from itc_mlir.compiler.signatures import saved_signature
from itc_mlir.compiler.tensors import torch_dtype
from itc_mlir.examples import TENSOR
from itc_mlir.runtime import Executable
from itc_mlir.runtime.signature import Signature

_CPU = torch.device("cpu")

Form = tuple[pytree.TreeSpec, Sequence[Any]]
"""A structure and its leaves, of which each is `TENSOR` or a value that is compiled in."""


def form_of(value: Any) -> Form:
    leaves, structure = pytree.tree_flatten(value)
    return structure, [TENSOR if isinstance(leaf, Tensor) else leaf for leaf in leaves]


class Variant:
    def __init__(self, arguments: Form, result: Form, executable: Executable) -> None:
        self.executable = executable
        self.last_use = 0
        self._outputs = [(spec.shape, torch_dtype(spec.dtype)) for spec in executable.outputs]
        self._arguments, (self._structure, self._leaves) = arguments, result
        self._is_one_tensor = self._structure.is_leaf() and self._leaves[0] is TENSOR

    def signature(self, parameters: Sequence[str]) -> Signature:
        """As an artifact keeps it, given the names of `forward`'s parameters."""
        return saved_signature(parameters, self._arguments, (self._structure, self._leaves))

    def run(self, input_addresses: list[int]) -> list[Tensor]:
        """The inputs must be contiguous and of this variant's types: nothing checks them here."""
        outputs = [torch.empty(shape, dtype=dtype, device=_CPU) for shape, dtype in self._outputs]
        self.executable.run(input_addresses + [output.data_ptr() for output in outputs])
        return outputs

    def structured(self, outputs: Sequence[Any]) -> Any:
        """The outputs as the model itself returns them."""
        if self._is_one_tensor:
            return outputs[0]
        remaining = iter(outputs)
        leaves = [next(remaining) if leaf is TENSOR else leaf for leaf in self._leaves]
        return self._structure.unflatten(leaves)
