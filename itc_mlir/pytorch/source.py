"""What a compiled model's further variants are compiled from."""

import pickle
from contextlib import suppress
from typing import Any

import torch

from itc_mlir.pytorch.calls import Arguments
from itc_mlir.pytorch.guard.fingerprint import Fingerprint
from itc_mlir.pytorch.guard.weights import Weights
from itc_mlir.pytorch.variant_building import Model, VariantBuilder, eager_module
from itc_mlir.pytorch.verification import named_tensors, run_eager
from itc_mlir.support.errors import InputError, UnsupportedError


class Source:
    """A snapshot of the model, which shares its tensors and still reads its global variables."""

    def __init__(
        self, model: Model, builder: VariantBuilder, witness: tuple[Arguments, Any] | None
    ) -> None:
        """The `witness` is a call and its result."""
        self.model, self.builder = model, builder
        self._witness = witness and (witness[0], named_tensors(witness[1]))
        self._digest = self._contents()

    def require_same_contents(self) -> None:
        weights, others = self._contents()
        if (weights, others) != self._digest:
            raise _changed("weights have" if others == self._digest[1] else "attributes have")

    def require_same_behaviour(self) -> None:
        if self._witness:
            call, expected = self._witness
            with torch.autocast("cpu", enabled=False):
                result = named_tensors(run_eager(eager_module(self.model), call))
            try:
                torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-5, equal_nan=True)
            except AssertionError:
                raise _changed("result on the example has") from None

    def pickled(self) -> bytes | None:
        with suppress(Exception):  # A model may hold anything, such as a lambda.
            self.require_same_contents()
            return pickle.dumps(self)
        return None

    @staticmethod
    def restored(source: "Source | bytes | None") -> "Source":
        if isinstance(source, Source):
            return source
        with suppress(Exception):  # Its class may not exist in this process.
            restored = pickle.loads(source or b"")
            restored._digest = restored._contents()  # A pickle unties tensors on one storage.
            return restored
        raise InputError(
            "these inputs need a new variant, but the PyTorch model could not be pickled with "
            "the compiled one\nhint: compile with dynamic=True"
        )

    def _contents(self) -> tuple[str, str]:
        """The digests of its weights, and of all else that it holds."""
        walk, others = Fingerprint(with_code=False), ""
        with suppress(UnsupportedError):  # The weights are among the nearest objects.
            others = walk.structure_of(eager_module(self.model))
        return Weights(walk.tensors).digest, others * walk.is_portable


def _changed(what: str) -> InputError:
    return InputError(
        f"these inputs need a new variant, but the model's {what} changed since it was compiled\n"
        "hint: call itc.compile again"
    )
