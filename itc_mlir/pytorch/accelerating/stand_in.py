"""A second handle on a module, whose `forward` runs as native code.

A stand-in and its module have one `__dict__`, so there is nothing to keep in step: every attribute,
parameter, buffer and hook of one is the other's. Only the class differs. The stand-in's is a
subclass that replaces `forward`, and hands out a stand-in for each submodule.
"""

import copy
import types
from collections.abc import Iterator, MutableMapping
from typing import Any
from weakref import WeakValueDictionary

from torch.jit import ScriptModule
from torch.nn import Module

from itc_mlir.importers.torch.copying import ORIGINAL, original_of
from itc_mlir.importers.torch.private import MODULES
from itc_mlir.pytorch.accelerating.options import Options
from itc_mlir.pytorch.accelerating.parts import Part
from itc_mlir.pytorch.accelerating.sentences import encoding
from itc_mlir.pytorch.pooling import is_sentence_transformer

_PART, _CHILDREN = "itc_part", "itc_children"
_CLASSES = WeakValueDictionary[type, type]()


def stand_in_for(module: Module, options: Options, path: str = "") -> Any:
    twin: Any = object.__new__(_class_for(type(module)))
    own = {"__dict__": vars(module), ORIGINAL: module, _CHILDREN: {}}
    for name, value in (own | {_PART: Part(module, path, options)}).items():
        object.__setattr__(twin, name, value)
    return twin


def can_have_stand_in(module: Any) -> bool:
    """Whether it is a module that keeps all that it has in its `__dict__`."""
    has_slots = type(original_of(module)).__basicsize__ > Module.__basicsize__
    return isinstance(module, Module) and not (has_slots or isinstance(module, ScriptModule))


def _class_for(base: type) -> type:
    if (known := _CLASSES.get(base)) is None:
        members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        if hasattr(base, "can_generate") and hasattr(base, "generate"):
            from itc_mlir.pytorch.accelerating.generation import overrides_of

            members |= overrides_of(base)
        if is_sentence_transformer(base):
            members["encode"] = encoding(base)
        bases = _StandIn, base
        known = _CLASSES[base] = types.new_class(
            base.__name__, bases, {}, lambda x: x.update(members)
        )
    return known


class _NativeForward:
    """What a stand-in gives for the `forward` that its module has at that moment."""

    __slots__ = ("__self__", "__wrapped__", "own")

    def __init__(self, twin: Any) -> None:
        self.__self__, self.__wrapped__ = twin, twin.itc_original.forward
        self.own = vars(twin).get("forward")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        twin, whole = self.__self__, self.__wrapped__
        return twin.itc_part.call(whole, _bound_to(twin, whole), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


class _Forward:
    """It comes before a `forward` in the module's `__dict__`, as well as before its class's."""

    def __get__(self, twin: Any, owner: type) -> Any:
        if twin is None:
            return owner.__bases__[1].forward
        is_compiled = twin.itc_part.is_compiled
        return _NativeForward(twin) if is_compiled else _bound_to(twin, twin.itc_original.forward)

    def __set__(self, twin: Any, forward: Any) -> None:
        """Putting back what was read from the stand-in restores what the module had."""
        vars(twin)["forward"] = forward
        if isinstance(forward, _NativeForward) and forward.__self__ is twin:
            vars(twin)["forward"] = forward.own
            if forward.own is None:
                self.__delete__(twin)

    def __delete__(self, twin: Any) -> None:
        object.__delattr__(twin.itc_original, "forward")


def _bound_to(twin: Any, method: Any) -> Any:
    is_modules = type(method) is types.MethodType and method.__self__ is twin.itc_original
    return types.MethodType(method.__func__, twin) if is_modules else method


class _Submodules(MutableMapping[str, Any]):
    """A module's table of submodules, as its stand-in shows it."""

    def __init__(self, twin: Any) -> None:
        self._twin, self._modules = twin, vars(twin)[MODULES]

    def __getitem__(self, name: str) -> Any:
        return _child(self._twin, name, self._modules[name])

    def __setitem__(self, name: str, module: Any) -> None:
        self._modules[name] = _handed_back(self._twin, module)

    def __delitem__(self, name: str) -> None:
        del self._modules[name]

    def __iter__(self) -> Iterator[str]:
        for gone in self._twin.itc_children.keys() - self._modules.keys():
            self._twin.itc_children.pop(gone, None)
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def copy(self) -> dict[str, Any]:
        return dict(self)


def _child(twin: Any, name: str, module: Any) -> Any:
    if not can_have_stand_in(module) or isinstance(module, _StandIn):
        return module
    child = twin.itc_children.get(name)
    if child is None or child.itc_original is not module:
        part = twin.itc_part
        child = stand_in_for(module, part.options, f"{part.path}.{name}".removeprefix("."))
        twin.itc_children[name] = child
    elif type(child).__bases__[1] is not type(module):
        _follow_class(child)
    return child


def _handed_back(twin: Any, value: Any) -> Any:
    """The model holds its own modules, even where it is given their stand-ins in a new wrapper."""

    def is_ours(module: Any) -> bool:
        return isinstance(module, _StandIn) and module.itc_part.options is twin.itc_part.options

    if is_ours(value):
        return original_of(value)
    if isinstance(value, Module) and type(modules := vars(value).get(MODULES)) is dict:
        modules.update({name: _handed_back(twin, inner) for name, inner in modules.items()})
    return value


def _follow_class(twin: Any) -> None:
    vars(object)["__class__"].__set__(twin, _class_for(type(twin.itc_original)))


class _StandIn:
    __slots__ = ORIGINAL, _PART, _CHILDREN
    itc_original: Module
    itc_part: Part
    forward = _Forward()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)` makes a plain module."""
        return cls.__bases__[1](*args, **kwargs)

    def __init_subclass__(cls) -> None:
        """The model's own bases are not told, since some keep a registry of their subclasses."""

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        return type(self.itc_original)

    @__class__.setter
    def __class__(self, class_: type) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        self.itc_original.__class__ = class_
        _follow_class(self)

    def __getattr__(self, name: str) -> Any:
        if type(self).__bases__[1] is not type(self.itc_original):
            _follow_class(self)
            return getattr(self, name)
        value = super().__getattr__(name)  # pyright: ignore[reportAttributeAccessIssue]
        return _child(self, name, value) if vars(self)[MODULES].get(name) is value else value

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _handed_back(self, value))

    def __eq__(self, other: object) -> bool:
        return self.itc_original == original_of(other)

    def __hash__(self) -> int:
        return hash(self.itc_original)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy compiles when it is called, which the disk cache makes quick."""
        return stand_in_for, (self.itc_original, self.itc_part.options, self.itc_part.path)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        make, arguments = self.__reduce_ex__(None)
        return make(*copy.deepcopy(arguments, memo))

    def __copy__(self) -> Any:
        part = self.itc_part
        return stand_in_for(copy.copy(self.itc_original), part.options, part.path)


def _set_submodules(twin: Any, modules: Any) -> None:
    vars(twin)[MODULES] = {name: _handed_back(twin, module) for name, module in modules.items()}


setattr(_StandIn, MODULES, property(_Submodules, _set_submodules))
