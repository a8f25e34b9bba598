"""What `itc.compile` returns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from itc_mlir.runtime import Executable
from itc_mlir.runtime.artifact import write_artifact
from itc_mlir.runtime.model import Variant, model_artifact
from itc_mlir.runtime.signature import distinct_names, flat_signature, in_order
from itc_mlir.runtime.state import State
from itc_mlir.support.arrays import as_tensor, input_array, with_scalars
from itc_mlir.support.errors import InputError
from itc_mlir.support.files import PathLike, has_suffix
from itc_mlir.transforms.quantization.quality import QuantizationReport


class CompiledModel(ABC):
    """A model as native code. It gives tensors for tensors and arrays for arrays.

    Every call returns new results, and any number of threads may call at once.
    """

    def __init__(
        self, executable: Executable, quantization: QuantizationReport | None = None
    ) -> None:
        self.executable = executable
        """The code that serves the example."""
        self.quantization = quantization
        """With `quantize=`, its `sqnr` in dB and its `integer_share` of the multiply-adds."""
        self._state: State | None = None

    def reset(self) -> None:
        """Go back to the state that the model was compiled with, if it keeps any."""
        if self._state:
            self._state.reset()

    @abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def executable_for(self, inputs: Sequence[np.ndarray]) -> Executable:
        """The first code so far that serves these tensors, or else the example's."""
        for executable in self._executables():
            with suppress(InputError):
                executable.buffers_for(inputs)
                return executable
        return self.executable

    def _executables(self) -> list[Executable]:
        return [self.executable]

    def save(self, path: PathLike) -> None:
        """Write every variant and target so far to one file, for `itc_mlir.runtime.load`.

        A path that ends in `.o` or `.so` gets a library for C instead, and a header beside it.
        """
        from itc_mlir.exporters import c

        variants = self._saved_variants()
        if not has_suffix(path, *c.SUFFIXES):
            artifact = model_artifact(variants)
            write_artifact(path, self._state.added_to(artifact) if self._state else artifact)
        elif len(self.executable.programs) > 1:
            raise InputError("a library for C holds one target: compile one for each")
        else:
            c.write_library(self.executable.program, variants[0][0].tensor_names, path, self._state)

    @abstractmethod
    def _saved_variants(self) -> list[Variant]:
        """The example's comes first."""


class CompiledModule(CompiledModel):
    """A module's `@main`. Several results come as a tuple."""

    def __init__(
        self,
        executable: Executable,
        input_names: Sequence[str],
        quantization: QuantizationReport | None = None,
    ) -> None:
        super().__init__(executable, quantization)
        self.input_names = input_names

    def _saved_variants(self) -> list[Variant]:
        counts = len(self.executable.inputs), len(self.executable.outputs)
        return [(flat_signature(self.input_names, *counts), self.executable)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            names = distinct_names(self.input_names, len(self.executable.inputs))
            args = tuple(in_order(names, args, kwargs))
        args = with_scalars(args, self.executable.inputs)
        arrays = [input_array(value, f"input {number}") for number, value in enumerate(args)]
        results = self.executable(*arrays, names=self.input_names)
        if not all(isinstance(value, np.ndarray | np.generic) for value in args):
            results = tuple(map(as_tensor, results))
        return results[0] if len(results) == 1 else results
