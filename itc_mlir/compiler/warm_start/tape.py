"""The operations that a model runs. However it came by a number, this is where that shows."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from itc_mlir.compiler.warm_start.fingerprint import Fingerprint


class Tape(TorchDispatchMode):
    """Notes each operator, its settings and where its tensors come from."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._steps, self._constants = list[str](), list[Tensor]()
        self._sources = {id(x): (weakref.ref(x), f"input {n}") for n, x in enumerate(inputs)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping Dynamo imports it, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self._steps.append(f"{func}{self.named(args)}{self.named(kwargs or {})}")
        result = func(*args, **(kwargs or {}))
        for position, value in enumerate(result if isinstance(result, list | tuple) else [result]):
            if isinstance(value, Tensor):
                source = f"{len(self._steps)}.{position} {value.dtype}"
                self._sources[id(value)] = weakref.ref(value), source
        return result

    def digest(self, fingerprint: Fingerprint, *results: Any) -> str:
        """With the values of the tensors that are neither inputs nor an operator's results."""
        return fingerprint.of(self._steps, self._constants, *results)

    def named(self, value: Any) -> Any:
        """The value with each tensor replaced by where it came from."""
        if isinstance(value, list | tuple):
            return [self.named(item) for item in value]
        if isinstance(value, dict):
            return {key: self.named(item) for key, item in value.items()}
        if not isinstance(value, Tensor):
            return value
        known, source = self._sources.get(id(value), (None, ""))
        if known and known() is value:
            return source
        self._constants.append(value)
        return "constant"
