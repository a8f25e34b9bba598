"""A PyTorch model's native code for one set of input shapes, or for all that its axes allow."""

import copyreg
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from itc_mlir.importers.torch.examples import COMPLEX, TENSOR
from itc_mlir.importers.torch.private import pytree
from itc_mlir.pytorch.calls import Arguments
from itc_mlir.pytorch.signatures import saved_signature
from itc_mlir.pytorch.tensors import torch_dtype
from itc_mlir.runtime import Executable
from itc_mlir.runtime.signature import Signature
from itc_mlir.support.errors import InputError, OutOfRoom

_CPU = torch.device("cpu")

Form = tuple[pytree.TreeSpec, Sequence[Any]]
"""A structure and its leaves: `TENSOR`, `COMPLEX`, or a value that is compiled in."""

# Unpickled as it is, a leaf warns that its class is deprecated.
copyreg.pickle(type(pytree.treespec_leaf()), lambda _: (pytree.treespec_leaf, ()))


def form_of(value: Any) -> Form:
    leaves, structure = pytree.tree_flatten(value)
    kinds = TENSOR, COMPLEX
    return structure, [kinds[x.is_complex()] if isinstance(x, Tensor) else x for x in leaves]


class Variant:
    def __init__(self, call: Arguments, result: Form, executable: Executable) -> None:
        self.executable = executable
        self._dtypes = [torch_dtype(spec.dtype) for spec in executable.outputs]
        self._arguments, (self._structure, self._leaves) = form_of(call.unflattened()), result
        self._is_one_tensor = self._structure.is_leaf() and self._leaves[0] is TENSOR

    def signature(self, parameters: Sequence[str]) -> Signature:
        """As an artifact keeps it, given the names of `forward`'s parameters."""
        return saved_signature(parameters, self._arguments, (self._structure, self._leaves))

    def at(self, shapes: tuple[tuple[int, ...], ...]) -> "SizedVariant":
        """It raises InputError if it does not serve those shapes."""
        sizes, outputs, is_small = self.executable.call_for(shapes)
        specs, grows = (
            list(zip(outputs, self._dtypes, strict=True)),
            self.executable.program.axes.rooms,
        )
        return SizedVariant(self, sizes, specs, is_small, shapes if grows else None)

    def serving(self, shapes: tuple[tuple[int, ...], ...]) -> "SizedVariant | None":
        try:
            return self.at(shapes)
        except InputError:
            return None

    def run(self, call: Arguments) -> list[Tensor]:
        return self.at(call.shapes()).run(call.addresses())

    def structured(self, outputs: Sequence[Any]) -> Any:
        """The outputs as the model itself returns them."""
        if self._is_one_tensor:
            return outputs[0]
        remaining = iter(outputs)
        leaves = [
            next(remaining)
            if leaf is TENSOR
            else _complex(next(remaining))
            if leaf is COMPLEX
            else leaf
            for leaf in self._leaves
        ]
        return self._structure.unflatten(leaves)


class SizedVariant(NamedTuple):
    variant: Variant
    sizes: list[int]
    outputs: list[tuple[tuple[int, ...], torch.dtype]]
    is_small: bool
    shapes: tuple[tuple[int, ...], ...] | None
    """The inputs', if the outputs may need more room than they did."""

    def run(self, input_addresses: list[int]) -> list[Tensor]:
        """The inputs must be contiguous and of the right types: nothing checks them here."""
        while self.shapes is not None:
            with suppress(OutOfRoom):
                return self.variant.at(self.shapes)._replace(shapes=None).run(input_addresses)
        outputs = [torch.empty(shape, dtype=dtype, device=_CPU) for shape, dtype in self.outputs]
        addresses = [output.data_ptr() for output in outputs]
        executable = self.variant.executable
        shapes = executable.run(input_addresses + addresses + self.sizes, None, self.is_small)
        return outputs if shapes is None else list(map(_trimmed, outputs, shapes))


def _trimmed(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.view(-1)[: prod(shape)].view(shape).clone()


def _complex(pairs: Any) -> Any:
    if isinstance(pairs, Tensor):
        return torch.view_as_complex(pairs)
    return pairs.view(f"c{2 * pairs.itemsize}")[..., 0]
