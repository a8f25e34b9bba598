"""A hash of Python objects and of all that they hold, which is the same in every process."""

import logging
import threading
import weakref
from array import array
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.fx import GraphModule

from itc_mlir.importers.torch.copying import Slot, original_of
from itc_mlir.importers.torch.private import (
    HOOKS,
    REGISTRIES,
    UNREAD_BY_FORWARD,
    OperatorBase,
    OpOverloadPacket,
    pytree,
)
from itc_mlir.pytorch.guard.python_code import CodeReader, wrapper_parts
from itc_mlir.pytorch.guard.tripwire import Tripwire
from itc_mlir.pytorch.guard.weights import Weights, is_plain
from itc_mlir.support.errors import UnsupportedError

_MOST_OBJECTS = 200_000
"""A model that reaches more holds something else, such as its trainer."""
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_WITHOUT_EFFECT = (logging.Logger, type(threading.Lock()), type(threading.RLock()))
_UNREAD = UNREAD_BY_FORWARD | {"generation_config"}


class Fingerprint:
    """Objects are numbered as they are met, so two that are one differ from two that are equal."""

    def __init__(
        self, called: Any = None, state: Collection[Slot] = (), with_code: bool = True
    ) -> None:
        """The hooks of the module `called` do not count, nor do the values of the `state`."""
        self.tripwire = Tripwire()
        self.code = CodeReader(self.tripwire)
        self.tensors = list[Tensor]()
        """The weights that it has met. `structure_of` leaves their memory out."""
        self.is_portable = True
        """False once it has met an object that it cannot read, and knows only by its identity."""
        self._called, self._with_code, self._hashed = called, with_code, xxhash.xxh3_128()
        self._met, self._numbers = list[Any](), dict[int, int]()
        self._state_keys = dict[int, set[Any]]()
        for container, key in state:
            self._state_keys.setdefault(id(container), set()).add(key)
        self._state = {id(x) for held, key in state for x in pytree.tree_leaves(held[key])}

    def of(self, *values: Any) -> str:
        """The digest of these values. What an earlier call has read is not read again."""
        known, structure = len(self.tensors), self.structure_of(*values)
        return structure + Weights(self.tensors[known:]).digest

    def structure_of(self, *values: Any) -> str:
        self._hashed.reset()
        done = len(self._met)
        self._write(values)
        while done < len(self._met):
            if done > _MOST_OBJECTS:
                raise UnsupportedError(f"its code can reach over {_MOST_OBJECTS:,} Python objects")
            self._write(self._parts(self._met[done]))
            done += 1
        return self._hashed.hexdigest()

    def _write(self, parts: Sequence[Any]) -> None:
        self._hashed.update(ascii([self._name(part) for part in parts]).encode())

    def _name(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is tuple:
            return tuple(map(self._name, value))
        # Whether two equal lists of names are one list is an accident of how they were set.
        if kind in (dict, OrderedDict, list, set) and len(value) < 8 and _is_flat(value):
            return {kind.__name__: self._contents(value)}
        value = original_of(value)
        if (number := self._numbers.setdefault(id(value), len(self._met))) == len(self._met):
            self._met.append(value)
        return [number]

    def _parts(self, value: Any) -> Sequence[Any]:
        kind = type(value)
        if not self._with_code and issubclass(kind, FunctionType | type | ModuleType):
            return [value.__name__]
        if kind is FunctionType:
            return self.code.function_parts(value)
        if kind in (dict, OrderedDict, MappingProxyType, list, set, frozenset):
            return [kind.__name__, *self._contents(value)]
        if issubclass(kind, Tensor):
            return self._tensor_parts(value)
        if issubclass(kind, torch.nn.Module):
            return self._module_parts(value)
        if issubclass(kind, type):
            return self.code.class_parts(value)
        if issubclass(kind, ModuleType):
            return self.code.module_parts(value)
        if (
            issubclass(kind, np.ndarray | array | bytearray)
            and not np.asarray(value).dtype.hasobject
        ):
            self.tripwire.on(value, lambda: _array_parts(value))
            return _array_parts(value)
        if kind is ContextVar or issubclass(kind, threading.local):
            self.tripwire.on(value, lambda: _in_this_thread(value))
            return _in_this_thread(value)
        if kind is MethodType:
            return ["method", value.__func__, value.__self__]
        if issubclass(kind, weakref.ref):
            return ["reference", value()]
        if issubclass(kind, OperatorBase | OpOverloadPacket):
            return [str(value)]
        if issubclass(kind, _WITHOUT_EFFECT):
            return [kind]
        return wrapper_parts(value) or self._object_parts(value)

    def _contents(self, container: Any, subject: Any = None) -> list[Any]:
        state = self._state_keys.get(id(container), ())
        if isinstance(container, dict | MappingProxyType):
            self.tripwire.on_mapping(container, container if subject is None else subject, state)
            # Without a record of an object's own `hash`, which Python salts in each process.
            return [item for item in [*container.items()] if item[0] != "_original_object_hash"]
        self.tripwire.on_sequence(container, state)
        if isinstance(container, set | frozenset):
            return sorted(
                container, key=lambda x: repr(x) if _is_flat([x]) else Fingerprint().of(x)
            )
        return [*container]

    def _module_parts(self, module: torch.nn.Module) -> Sequence[Any]:
        own = vars(module)
        unread = _UNREAD.union(HOOKS) if module is self._called else _UNREAD
        self.tripwire.on_mapping(own, own, self._state_keys.get(id(own), ()))
        self.tripwire.on_class_of(module)
        if isinstance(module, GraphModule):
            return _graph_parts(module)
        return [type(module), *(item for item in [*own.items()] if item[0] not in unread)]

    def _tensor_parts(self, tensor: Tensor) -> Sequence[Any]:
        if not is_plain(tensor):
            return self._by_identity(tensor)
        if id(tensor) in self._state:
            return ["state", tensor.dtype, tuple(tensor.shape)]
        self.tensors.append(tensor)
        return [type(tensor), *self._contents(vars(tensor), tensor)]

    def _object_parts(self, value: Any) -> Sequence[Any]:
        """What `copy` would rebuild it from, and the attributes that its class may hide."""
        kind = type(value)
        own = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
        parts = [kind, *([] if own is None else self._contents(own))]
        if own is not None:
            self.tripwire.on_class_of(value)
        if slots := [x for c in kind.__mro__ if "__slots__" in vars(c) for x in _slots_in(c)]:
            self.tripwire.on(value, lambda: [getattr(value, name, None) for name in slots])
        if issubclass(kind, dict | list | set | deque):
            return parts + self._contents(value)
        try:
            recipe = value.__reduce_ex__(4)
            steps = [recipe] if isinstance(recipe, str) else recipe
            return parts + [list(x) if isinstance(x, Iterator) else x for x in steps]
        except Exception:  # That is the object's own code.
            return parts + self._by_identity(value)

    def _by_identity(self, value: Any) -> list[Any]:
        self.is_portable = False
        return [id(value)]


def _is_flat(container: Any) -> bool:
    members = (*container, *container.values()) if isinstance(container, Mapping) else container
    return all(type(member) in _PLAIN for member in members)


def _slots_in(class_: type) -> list[str]:
    return [name for name, x in vars(class_).items() if type(x) is MemberDescriptorType]


def _array_parts(value: Any) -> list[Any]:
    data = (dense := np.ascontiguousarray(value)).reshape(-1).view(np.uint8).data
    return [f"{dense.dtype!r} {np.shape(value)}", xxhash.xxh3_128_hexdigest(data)]


def _in_this_thread(variable: Any) -> list[Any]:
    if isinstance(variable, ContextVar):
        return [variable.name, variable.get(None)]
    return [*vars(variable), *vars(variable).values()]


def _graph_parts(module: GraphModule) -> Sequence[Any]:
    """Its class is made from its graph, whose nodes also hold the tracer's whole state."""
    state = vars(module)
    paths = [repr(node.meta.get("nn_module_stack")) for node in module.graph.nodes]
    held = [state[name] for name in ("training", *REGISTRIES)]
    return [module.code, *paths, *held, *(x for x in state.values() if isinstance(x, Tensor))]
