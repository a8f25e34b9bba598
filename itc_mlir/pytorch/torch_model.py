"""A compiled PyTorch model, which compiles another variant for a call that none so far serves."""

import itertools
import pickle
import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.model import CompiledModel
from itc_mlir.importers.torch.dynamic import Wish, Wishes, wishes_of
from itc_mlir.importers.torch.examples import example_call, example_inputs
from itc_mlir.pytorch.calls import Arguments, CallForm, positional_names
from itc_mlir.pytorch.variant import SizedVariant, Variant
from itc_mlir.pytorch.variant_building import VariantBuilder
from itc_mlir.pytorch.weight_watch import WeightWatch, weights_of
from itc_mlir.runtime import Executable
from itc_mlir.runtime.executable import MOST_KNOWN_SHAPES
from itc_mlir.support.arrays import as_array
from itc_mlir.support.errors import InputError, MismatchError, UnsupportedError
from itc_mlir.support.forking import COMPILING

MOST_VARIANTS = 16
_CLOCK = itertools.count(1)


class CompiledTorchModel(CompiledModel):
    def __init__(
        self,
        model: Any,
        args: Any,
        kwargs: Any,
        driver: Driver,
        verify: bool,
        dynamic: Any = None,
        wishes: Wishes | None = None,
    ) -> None:
        """`wishes` are `dynamic` as a wrapper has worked it out for the model inside."""
        if not isinstance(model, torch.nn.Module | ExportedProgram):
            raise InputError(
                "the model must be a torch.nn.Module, an ExportedProgram or an xDSL module, "
                f"not {type(model).__name__}"
            )
        args, kwargs = example_inputs(*example_call(model, args, kwargs))
        builder = VariantBuilder(model, driver, verify)
        self._signature = CallForm(builder.eager, args, kwargs)
        example = self._signature.bind(args, kwargs)
        self._wishes = wishes_of(dynamic, model, args, kwargs) if wishes is None else wishes
        self._places = example.tensor_places()
        self._generalizes = dynamic is None and not self._wishes
        """Whether a second shape makes every axis vary."""
        with COMPILING:
            first, notes = builder.build(example, self._wishes)
            self._source: _Source | bytes | None = _Source(builder)
        for note in notes:
            warnings.warn(note, stacklevel=3)
        super().__init__(first.executable, driver.report)
        self._parameters, self._first, self._variants = (
            positional_names(builder.eager),
            first,
            [first],
        )
        self._forget_calls()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        types = None if kwargs else _plain_types(args)
        if sized := self._by_plain_types.get(types):
            variant = sized.variant
            variant.last_use = next(_CLOCK)
            if type(args[0]) is np.ndarray:
                return variant.structured(variant.executable(*args))
            if addresses := _addresses(args):
                return variant.structured(sized.run(addresses))
        return self._general_call(args, kwargs, types)

    def __getstate__(self) -> dict[str, Any]:
        """The PyTorch model goes along if it can, and is unpickled only to compile a variant."""
        source = self._source
        if isinstance(source, _Source):
            source = source.pickled()
        return vars(self) | {"_source": source, "_by_plain_types": {}}

    def __deepcopy__(self, memo: Any) -> "CompiledTorchModel":
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _by_plain_types={})
        return copy

    def _executables(self) -> list[Executable]:
        return [one.executable for one in self._variants if one.fixed == self._first.fixed]

    def _saved_variants(self) -> list[Any]:
        variants = dict.fromkeys([self._first, *self._variants])
        return [(variant.signature(self._parameters), variant.executable) for variant in variants]

    def _general_call(self, args: Sequence[Any], kwargs: Mapping[str, Any], types: Hashable) -> Any:
        call = self._signature.bind(args, kwargs)
        sized = self._serving(call) or self._add_variant(call)
        sized.variant.last_use = next(_CLOCK)
        if types and {type(arg) for arg in args} in ({Tensor}, {np.ndarray}):
            if len(self._by_plain_types) >= MOST_KNOWN_SHAPES:
                self._forget_calls()
            self._by_plain_types[types] = sized
        outputs = sized.run(call.addresses())
        return sized.variant.structured(
            list(map(as_array, outputs)) if call.wants_arrays else outputs
        )

    def _forget_calls(self) -> None:
        self._by_plain_types: dict[Hashable, SizedVariant] = {}
        """For calls with only tensors, or only arrays, in positional order."""

    def _serving(self, call: Arguments) -> SizedVariant | None:
        fixed, shapes = call.fixed(), call.shapes()
        for variant in self._variants:
            if variant.fixed == fixed:
                with suppress(InputError):
                    return variant.at(shapes)
        return None

    def _add_variant(self, call: Arguments) -> SizedVariant:
        with COMPILING:
            if sized := self._serving(call):
                return sized
            self._source = source = _Source.restored(self._source)
            self._signature.check(call, (builder := source.builder()).eager)
            variant, kept = self._built(builder, call), self._variants
            if len(kept) >= MOST_VARIANTS:
                kept = [one for one in kept if one is not min(kept, key=attrgetter("last_use"))]
                self._forget_calls()
            variant.last_use = next(_CLOCK)
            self._variants = [*kept, variant]
            return variant.at(call.shapes())

    def _built(self, builder: VariantBuilder, call: Arguments) -> Variant:
        """A general variant if there can be one, and otherwise one for exactly this call."""
        shapes, wishes = call.shapes(), self._wishes
        is_second = any(variant.fixed == call.fixed() for variant in self._variants)
        if (self._generalizes and is_second) or (wishes and call.tensor_places() != self._places):
            wishes = {
                (n, axis): Wish() for n, shape in enumerate(shapes) for axis in range(len(shape))
            }
        wishes = {axis: replace(wish, required=False) for axis, wish in wishes.items()}
        if wishes and all(map(all, shapes)):
            with suppress(InputError, MismatchError, UnsupportedError):
                variant, _ = builder.build(call, wishes)
                self._generalizes &= bool(variant.executable.program.axes)
                return variant
        return builder.build(call, {})[0]


class _Source:
    """What further variants are compiled from."""

    def __init__(self, builder: VariantBuilder) -> None:
        self._builder, self._watch = builder, WeightWatch(weights_of(builder.eager))

    def builder(self) -> VariantBuilder:
        if not self._watch.matches(weights_of(self._builder.eager)):
            raise InputError(
                "these inputs need a new variant, but the model's weights have changed since "
                "it was compiled\nhint: call itc.compile again"
            )
        return self._builder

    def pickled(self) -> bytes | None:
        with suppress(Exception):  # A model may hold anything, such as a lambda.
            return pickle.dumps(self.builder())
        return None

    @staticmethod
    def restored(source: "_Source | bytes | None") -> "_Source":
        if isinstance(source, _Source):
            return source
        with suppress(Exception):  # Its class may not exist in this process.
            return _Source(pickle.loads(source or b""))
        raise InputError(
            "these inputs need a new variant, but the PyTorch model could not be pickled with "
            "the compiled one\nhint: compile with dynamic=True"
        )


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
