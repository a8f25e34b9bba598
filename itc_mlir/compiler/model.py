"""What `itc.compile` returns."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from itc_mlir.errors import InputError
from itc_mlir.interpreter import as_array
from itc_mlir.runtime import Executable
from itc_mlir.transforms.quantization.report import QuantizationReport


class CompiledModel(ABC):
    """A model as native code. It gives tensors for tensors and arrays for arrays.

    Every call returns new results, and any number of threads may call at once.
    """

    def __init__(
        self, executable: Executable, quantization: QuantizationReport | None = None
    ) -> None:
        self.executable = executable
        """The code for the example's shapes."""
        self.quantization = quantization
        """With `quantize=`, its `sqnr` in dB and its `integer_share` of the multiply-adds."""

    @abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...


class CompiledModule(CompiledModel):
    """A module's `@main`, for its one set of shapes. Several results come as a tuple."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            raise InputError(f"a module's inputs have no names, but got {', '.join(kwargs)}")
        if all(isinstance(value, np.ndarray | np.generic) for value in args):
            results = self.executable(*map(np.asarray, args))
        else:
            results = self._run_on_tensors(args)
        return results[0] if len(results) == 1 else results

    def _run_on_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        from itc_mlir.compiler.tensors import as_tensor, dense_tensor

        arrays = [as_array(dense_tensor(value, f"input {i}")) for i, value in enumerate(args)]
        return tuple(map(as_tensor, self.executable(*arrays)))
