"""A saved model: one program for each variant, called as the original was."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from itc_mlir.runtime.artifact import Artifact
from itc_mlir.runtime.executable import Executable
from itc_mlir.runtime.signature import Signature
from itc_mlir.support.arrays import with_scalars
from itc_mlir.support.errors import InputError

Variant = tuple[Signature, Executable]


def model_artifact(variants: Sequence[Variant]) -> Artifact:
    """The first variant is the example's."""
    executables = {str(number): executable for number, (_, executable) in enumerate(variants)}
    return Artifact("model", executables, [signature for signature, _ in variants])


class LoadedModel:
    """A loaded model on NumPy arrays. It is thread-safe, and its results are newly allocated."""

    def __init__(self, artifact: Artifact) -> None:
        signatures = msgspec.convert(artifact.metadata, list[Signature])
        self._variants = list(zip(signatures, artifact.executables.values(), strict=True))
        if not signatures or not all(_agree(*variant) for variant in self._variants):
            raise ValueError("its signatures do not fit its programs")
        self._signature, self.executable = self._variants[0]
        self.inputs, self.outputs = self.executable.inputs, self.executable.outputs
        """The shape and dtype of each tensor of the example."""
        self.input_names = self._signature.tensor_names
        self.target = self.executable.program.target.name
        self._is_plain = self._signature.positional == len(self.inputs) and all(
            tree.kind == "tensor" for tree in self._signature.arguments
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args = with_scalars(args, self.inputs) if self._is_plain else args
        if self._is_plain and not kwargs and len(self._variants) == 1:
            return self._signature.result.build(
                iter(self.executable(*args, names=self.input_names))
            )
        faults, given = dict[str, None](), len(args) + len(kwargs)
        # An argument that is left out has its default, unless no variant was compiled for that.
        ranked = sorted(self._variants, key=lambda variant: len(variant[0].names) != given)
        for signature, executable in ranked:
            try:
                tensors = signature.tensors_in(_bound(signature, args, kwargs))
                results = executable(*tensors, names=signature.tensor_names)
                return signature.result.build(iter(results))
            except InputError as error:
                faults[str(error)] = None
        raise InputError("; or ".join(faults))

    def with_state(self, inputs: Sequence[Any]) -> list[Any]:
        """What a program takes: the inputs, and then the present state, if the model keeps any."""
        return [*inputs]

    def executable_for(self, inputs: Sequence[Any]) -> Executable:
        """The first program that serves these arrays with the example's constants, or the first."""
        for signature, executable in self._variants:
            with suppress(InputError):
                if signature == self._signature and executable.buffers_for(inputs):
                    return executable
        return self.executable


def _bound(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Bind arguments by name. A flat sequence of arrays may replace nested arguments."""
    count = len(signature.tensor_names)
    is_flat = len(args) == count and all(isinstance(arg, np.ndarray) for arg in args)
    by_name = signature.arguments[signature.positional :]
    if kwargs or not is_flat or any(tree.tensor_count for tree in by_name):
        return signature.bind(args, kwargs)
    tensors, pairs = iter(args), zip(signature.names, signature.arguments, strict=True)
    return {name: tree.build(tensors) for name, tree in pairs}


def _agree(signature: Signature, executable: Executable) -> bool:
    return len(signature.tensor_names) == len(
        executable.inputs
    ) and signature.result.tensor_count == len(executable.outputs)
