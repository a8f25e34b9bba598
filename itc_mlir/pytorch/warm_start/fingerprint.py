"""A hash of Python objects and of all that they hold, which is the same in every process."""

import logging
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch._ops import OperatorBase, OpOverloadPacket
from torch.fx import GraphModule

from itc_mlir.pytorch.warm_start import python_code
from itc_mlir.pytorch.weight_watch import is_watchable

_MOST_OBJECTS = 200_000
"""A model that reaches more holds something else, such as its trainer."""
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_CONTAINERS = frozenset({list, set, dict, OrderedDict})
_WITHOUT_EFFECT = (logging.Logger, type(threading.Lock()), type(threading.RLock()))


class Fingerprint:
    """Objects are numbered as they are met, so two that are one differ from two that are equal.

    It raises, with any type of exception, on an object whose state cannot be read.
    """

    def __init__(self) -> None:
        self._hashed = xxhash.xxh3_128()
        self._met, self._numbers = list[Any](), dict[int, int]()
        self._first_at = dict[int, int]()

    def of(self, *values: Any) -> str:
        """The digest of these values. What an earlier call has read is not read again."""
        self._hashed.reset()
        done = len(self._met)
        self._write(values)
        while done < len(self._met):
            if done > _MOST_OBJECTS:
                raise OverflowError("too many objects")
            self._write(self._parts(self._met[done]))
            done += 1
        return self._hashed.hexdigest()

    def _write(self, parts: Sequence[Any]) -> None:
        self._hashed.update(ascii([self._name(part) for part in parts]).encode())

    def _name(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN or (kind in _CONTAINERS and not value):
            return value
        if kind is tuple:
            return tuple(map(self._name, value))
        if (number := self._numbers.setdefault(id(value), len(self._met))) == len(self._met):
            self._met.append(value)
        return [number]

    def _parts(self, value: Any) -> Sequence[Any]:
        kind = type(value)
        if kind is FunctionType:
            return python_code.function_parts(value)
        if kind in (dict, OrderedDict, MappingProxyType):
            return [kind.__name__, *_items(value)]
        if kind is list:
            return ["list", *value]
        if kind in (set, frozenset):
            return [kind.__name__, *sorted(value, key=lambda member: Fingerprint().of(member))]
        match value:
            case Tensor():
                return self._tensor_parts(value)
            case np.ndarray() if kind is np.ndarray and not value.dtype.hasobject:
                return ["array", repr(value.dtype), value.shape, _contents(value)]
            case GraphModule():
                return _graph_parts(value)
            case torch.nn.Module():
                return [kind, *vars(value).items()]
            case type():
                return python_code.class_parts(value)
            case ModuleType():
                return python_code.module_parts(value)
            case MethodType():
                return ["method", value.__func__, value.__self__]
            case weakref.ref():
                return ["reference", value()]
            case OperatorBase() | OpOverloadPacket():
                return [str(value)]
            case _ if isinstance(value, _WITHOUT_EFFECT):
                return [kind]
        return python_code.wrapper_parts(value) or _object_parts(value)

    def _tensor_parts(self, tensor: Tensor) -> Sequence[Any]:
        if not is_watchable(tensor):
            raise TypeError("not a plain dense tensor")
        # Tied weights may be two tensors on one memory.
        tie = self._first_at.setdefault(tensor.data_ptr(), len(self._first_at))
        dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
        data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
        form = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.requires_grad
        return [type(tensor), form, tie, _contents(data), *vars(tensor).items()]


def _items(mapping: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """Without a record of an object's own `hash`, which Python salts anew in each process."""
    return (item for item in mapping.items() if item[0] != "_original_object_hash")


def _contents(array: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _graph_parts(module: GraphModule) -> Sequence[Any]:
    """Its class is made from its graph, whose nodes also hold the tracer's whole state."""
    state = vars(module)
    paths = [repr(node.meta.get("nn_module_stack")) for node in module.graph.nodes]
    held = [state[name] for name in ("training", "_modules", "_parameters", "_buffers")]
    return [module.code, *paths, *held, *(x for x in state.values() if isinstance(x, Tensor))]


def _object_parts(value: Any) -> Sequence[Any]:
    """What `copy` would rebuild it from, and the attributes that its class may hide from that."""
    recipe = value.__reduce_ex__(4)
    parts = [recipe] if isinstance(recipe, str) else recipe
    listed = (list(part) if isinstance(part, Iterator) else part for part in parts)
    return [type(value), *listed, *_items(getattr(value, "__dict__", {}))]
