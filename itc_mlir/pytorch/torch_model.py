"""A compiled PyTorch model, which compiles another variant for a call that none so far serves."""

import copy
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from itc_mlir.compiler.driver import Driver
from itc_mlir.compiler.model import CompiledModel
from itc_mlir.importers.torch.dynamic import Wishes, all_axes, wishes_of
from itc_mlir.importers.torch.examples import example_call, example_inputs
from itc_mlir.pytorch.calls import Arguments, CallForm, positional_names
from itc_mlir.pytorch.source import Source
from itc_mlir.pytorch.table import Key, Table
from itc_mlir.pytorch.variant import SizedVariant, Variant
from itc_mlir.pytorch.variant_building import VariantBuilder, eager_module, frozen
from itc_mlir.runtime import Executable
from itc_mlir.runtime.executable import MOST_KNOWN_SHAPES
from itc_mlir.support.arrays import as_array
from itc_mlir.support.errors import InputError
from itc_mlir.support.forking import COMPILING


class CompiledTorchModel(CompiledModel):
    """It stays the model as that was when it was compiled."""

    def __init__(
        self,
        model: Any,
        args: Any,
        kwargs: Any,
        driver: Driver,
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
        model, builder = frozen(model), VariantBuilder(driver)
        self._signature = CallForm(eager := eager_module(model), args, kwargs)
        example = self._signature.bind(args, kwargs)
        self._wishes = wishes_of(dynamic, model, args, kwargs) if wishes is None else wishes
        self._places, self._parameters = example.tensor_places(), positional_names(eager)
        self._generalizes = dynamic is None and not self._wishes
        """Whether a second shape makes every axis vary."""
        with COMPILING:
            self._first, notes, result = builder.build(model, example, self._wishes)
            witness = (example.cloned(), result()) if driver.verify else None
            self._source: Source | bytes | None = Source(model, builder, witness)
        for note in notes:
            warnings.warn(note, stacklevel=3)
        super().__init__(self._first.executable, driver.report)
        self._first_key, self._table = _key(example), Table[Variant]()
        self._table.add(self._first_key, self._first)
        self._by_plain_types: dict[Hashable, tuple[SizedVariant, Callable[[], None]]] = {}
        """For calls with only tensors, or only arrays, in positional order."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        types = None if kwargs else _plain_types(args)
        if known := self._by_plain_types.get(types):
            sized, note_use = known
            note_use()
            if type(args[0]) is np.ndarray:
                return sized.variant.structured(sized.variant.executable(*args))
            if addresses := _addresses(args):
                return sized.variant.structured(sized.run(addresses))
        return self._general_call(args, kwargs, types)

    def __getstate__(self) -> dict[str, Any]:
        """The PyTorch model goes along if it can, and is unpickled only to compile a variant."""
        source = self._source.pickled() if isinstance(self._source, Source) else self._source
        return vars(self) | {"_source": source, "_by_plain_types": {}}

    def __deepcopy__(self, memo: Any) -> "CompiledTorchModel":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _by_plain_types={}, _table=copy.copy(self._table))
        return twin

    def _executables(self) -> list[Executable]:
        return [variant.executable for variant in self._table.under(self._first_key)]

    def _saved_variants(self) -> list[Any]:
        variants = dict.fromkeys([self._first, *self._table.forms()])
        return [(variant.signature(self._parameters), variant.executable) for variant in variants]

    def _general_call(self, args: Sequence[Any], kwargs: Mapping[str, Any], types: Hashable) -> Any:
        call = self._signature.bind(args, kwargs)
        sized = self._serving(call) or self._add_variant(call)
        if types and {type(arg) for arg in args} in ({Tensor}, {np.ndarray}):
            if len(self._by_plain_types) >= MOST_KNOWN_SHAPES:
                self._by_plain_types = {}
            self._by_plain_types[types] = sized, self._table.use_of(sized.variant)
        outputs = sized.run(call.addresses())
        return sized.variant.structured(
            list(map(as_array, outputs)) if call.wants_arrays else outputs
        )

    def _serving(self, call: Arguments) -> SizedVariant | None:
        return self._table.find(_key(call), methodcaller("serving", call.shapes()))

    def _add_variant(self, call: Arguments) -> SizedVariant:
        with COMPILING:
            if sized := self._serving(call):
                return sized
            self._source = source = Source.restored(self._source)
            source.require_same_contents()
            self._signature.check(call, eager_module(source.model))
            source.require_same_behaviour()
            variant = source.builder.general(source.model, call, wishes := self._wishes_for(call))
            self._generalizes &= not wishes or bool(variant.executable.program.axes)
            self._table.add(_key(call), variant)
            self._by_plain_types = {}
            return variant.at(call.shapes())

    def _wishes_for(self, call: Arguments) -> Wishes:
        is_second = self._generalizes and self._table.under(_key(call))
        if is_second or (self._wishes and call.tensor_places() != self._places):
            return all_axes(call.shapes())
        return {axis: replace(wish, required=False) for axis, wish in self._wishes.items()}


def _key(call: Arguments) -> Key:
    return Key("", call.fixed)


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
