"""A compiled PyTorch model, which compiles another variant for each new input shape."""

import itertools
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from itc_mlir.arrays import as_array
from itc_mlir.compiler.calls import Arguments, CallForm, positional_names
from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.model import CompiledModel
from itc_mlir.compiler.variant import Variant
from itc_mlir.compiler.variant_building import VariantBuilder
from itc_mlir.compiler.weight_watch import WeightWatch, weights_of
from itc_mlir.errors import InputError
from itc_mlir.examples import example_inputs

MOST_VARIANTS = 16

COMPILING = threading.RLock()
"""Held while tracing: torch.export patches the model and some of PyTorch's global state."""


class CompiledTorchModel(CompiledModel):
    def __init__(self, model: Any, args: Any, kwargs: Any, driver: Driver, verify: bool) -> None:
        if not isinstance(model, torch.nn.Module | ExportedProgram):
            raise InputError(
                "the model must be a torch.nn.Module, an ExportedProgram or an xDSL module, "
                f"not {type(model).__name__}"
            )
        if isinstance(model, ExportedProgram) and args is None and not kwargs:
            args, kwargs = model.example_inputs or ((), {})
        args, kwargs = example_inputs(args, kwargs)
        self._builder = VariantBuilder(model, driver, verify)
        self._eager = self._builder.eager
        self._signature = CallForm(self._eager, args, kwargs)
        example = self._signature.bind(args, kwargs)
        with COMPILING:
            first = self._builder.build(example)
            self._watch = WeightWatch(weights_of(self._eager))
        super().__init__(first.executable, driver.report)
        self._first = first
        self._clock = itertools.count(1)
        self._variants: dict[Hashable, Variant] = {example.key(): first}
        self._by_plain_types: dict[Hashable, Variant] = {}
        """The variants for calls with only tensors, or only arrays, in positional order."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        types = None if kwargs else _plain_types(args)
        if variant := self._by_plain_types.get(types):
            variant.last_use = next(self._clock)
            if type(args[0]) is np.ndarray:
                return variant.structured(variant.executable(*args))
            if addresses := _addresses(args):
                return variant.structured(variant.run(addresses))
        return self._general_call(args, kwargs, types)

    def _saved_variants(self) -> list[Any]:
        parameters = positional_names(self._eager)
        variants = dict.fromkeys([self._first, *self._variants.values()])
        return [(variant.signature(parameters), variant.executable) for variant in variants]

    def _general_call(self, args: Sequence[Any], kwargs: Mapping[str, Any], types: Hashable) -> Any:
        call = self._signature.bind(args, kwargs)
        key = call.key()
        variant = self._variants.get(key) or self._add_variant(key, call)
        variant.last_use = next(self._clock)
        if types and {type(arg) for arg in args} in ({Tensor}, {np.ndarray}):
            self._remember(types, key, variant)
        outputs = variant.run(call.addresses())
        return variant.structured(list(map(as_array, outputs)) if call.wants_arrays else outputs)

    def _remember(self, types: Hashable, key: Hashable, variant: Variant) -> None:
        self._by_plain_types[types] = variant
        if key not in self._variants:  # Another thread has evicted it meanwhile.
            self._by_plain_types.pop(types, None)

    def _add_variant(self, key: Hashable, call: Arguments) -> Variant:
        self._signature.check(call)
        with COMPILING:
            if key in self._variants:
                return self._variants[key]
            if not self._watch.matches(weights_of(self._eager)):
                raise InputError(
                    "these inputs need a new variant, but the model's weights have changed since "
                    "it was compiled\nhint: call itc.compile again"
                )
            variant = self._builder.build(call)
            if len(self._variants) >= MOST_VARIANTS:
                del self._variants[min(self._variants, key=lambda k: self._variants[k].last_use)]
                self._by_plain_types.clear()
            variant.last_use = next(self._clock)
            self._variants[key] = variant
            return variant


def _plain_types(args: Sequence[Any]) -> Hashable:
    try:
        return tuple([(type(arg), arg.shape, arg.dtype) for arg in args])
    except (AttributeError, RuntimeError):
        return None


def _addresses(tensors: Sequence[Tensor]) -> list[int] | None:
    """None if native code cannot read one of the tensors where it lies."""
    try:
        addresses = [
            t.data_ptr() if t.is_cpu and t.is_contiguous() and not t.is_neg() else 0
            for t in tensors
        ]
    except RuntimeError:
        return None
    return None if 0 in addresses else addresses
