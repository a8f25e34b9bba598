"""The operations that a model runs. However it came by a number, this is where that shows."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from itc_mlir.importers.torch.private import HigherOrderOperator, hide_from_dynamo
from itc_mlir.pytorch.guard.fingerprint import Fingerprint
from itc_mlir.pytorch.watching import Watcher


class Tape(Watcher):
    """Notes each operator, its settings and where its tensors come from."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._has_gaps = False
        self._steps, self._constants = list[str](), list[Tensor]()
        self._sources = {id(x): (weakref.ref(x), f"input {n}") for n, x in enumerate(inputs)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping Dynamo imports it, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if isinstance(func, HigherOrderOperator):
            self._has_gaps = True
            return torch.compiler.disable(func)(*args, **(kwargs or {}))
        self._steps.append(f"{func}{self.named(args)}{self.named(kwargs or {})}")
        result = func(*args, **(kwargs or {}))
        for position, value in enumerate(result if isinstance(result, list | tuple) else [result]):
            if isinstance(value, Tensor):
                source = f"{len(self._steps)}.{position} {value.dtype}"
                self._sources[id(value)] = weakref.ref(value), source
        return result

    def digest(self, fingerprint: Fingerprint, *results: Any) -> str | None:
        """With the values of the tensors that are neither inputs nor an operator's results.

        There is none for a model with branches or loops, since one run does not show those.
        """
        return None if self._has_gaps else fingerprint.of(self._steps, self._constants, *results)

    def digest_of_steps(self) -> str:
        """Without the value of any tensor."""
        return Fingerprint().of(self._steps)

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


# In eager mode `torch.while_loop` starts Dynamo, which must not trace the tape.
if not hide_from_dynamo(Tape.__torch_dispatch__):
    Tape.__torch_dispatch__ = torch.compiler.disable(Tape.__torch_dispatch__)  # pyright: ignore[reportAttributeAccessIssue]
