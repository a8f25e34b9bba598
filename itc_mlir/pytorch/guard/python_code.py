"""What a function, a class or a module depends on, as it is in memory.

A user's code is followed into every value that it names. An installed library's is followed only
into other code and plain settings, since its other globals are caches, sessions and the like.
Python, NumPy, PyTorch and ITC are known by their versions, and only their patches are followed.
"""

import dis
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from functools import cached_property, lru_cache, partial, partialmethod
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from itc_mlir.pytorch.guard.tripwire import Tripwire

_FOUNDATIONS = ("torch", "numpy", "itc_mlir")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_WRAPPERS = (staticmethod, classmethod, property, cached_property, partial, partialmethod)
_WRAPPED = ("__func__", "func", "fget")
_MOST_SETTINGS = 32
_EMPTY = CellType()
_SETTINGS = (bool, int, float, str, type(None))


class _Author(Enum):
    FOUNDATION = auto()
    LIBRARY = auto()
    USER = auto()


class CodeReader:
    """Gives the parts of a function or a class, and leaves the tripwire on where it found them."""

    def __init__(self, tripwire: Tripwire) -> None:
        self._tripwire = tripwire
        self.users_names = set[str]()
        """All the names in the user's own code."""
        self.variables = set[str]()
        """The strings in the code that may name environment variables."""

    def function_parts(self, function: FunctionType) -> list[Any]:
        code, namespace = function.__code__, function.__globals__
        author, parts = _author(namespace), [_origin(namespace), code.co_qualname]
        held = _held_by(function)
        if author is _Author.FOUNDATION:
            return parts + [patch for value in held if (patch := _patch(value))]
        names = dict.fromkeys(name for inner in _nested(code) for name in inner.co_names)
        if author is _Author.USER:
            self.users_names.update(names)
            self._tripwire.on(function, lambda: [function.__code__, *_held_by(function)])
            imported = [sys.modules[name] for name in names if _is_users(sys.modules.get(name))]
            values = [*held, *self._read(namespace, _globals_read(code)), *imported]
            # A module counts by the members that the code names, unless it may name any.
            is_open = not names.keys().isdisjoint(["getattr", "vars", "__dict__"])
            followed = [*(x for x in values if is_open or not _is_module(x)), vars(function)]
        else:
            values = [*held, *self._read(namespace, [name for name in names if name in namespace])]
            followed = [*map(_setting_or_function, values)]
        texts = (x for inner in _nested(code) for x in inner.co_consts if isinstance(x, str))
        self.variables.update(
            x
            for x in texts
            if x.isidentifier() and (x.isupper() or "environ" in names or "getenv" in names)
        )
        members = self._members([*filter(_is_module, values)], names)
        return [*parts, *map(_instructions, _nested(code)), *followed, *members]

    def module_parts(self, module: ModuleType) -> list[Any]:
        """Of one that is passed around, so that no code shows which of its members are read."""
        namespace = vars(module)
        names = [name for name in namespace if not name.startswith("__")] * _is_users(module)
        return [_origin(namespace), *names, *self._read(namespace, names)]

    def functions_in(self, module: ModuleType) -> list[Any]:
        """Of a foundation's module whose functions others of its own call."""
        self._tripwire.on_mapping(vars(module), None)
        functions = [(name, x) for name, x in [*vars(module).items()] if callable(x)]
        return [(name, _patch(x) or getattr(x, "__name__", "")) for name, x in functions]

    def class_parts(self, class_: type) -> list[Any]:
        namespace = getattr(sys.modules.get(class_.__module__), "__dict__", {})
        author, members = _author(namespace), vars(class_)
        parts = [_origin(namespace), class_.__qualname__, class_.__bases__]
        self._tripwire.on_mapping(members, class_ if author is _Author.USER else None)
        for name, member in [*members.items()]:
            if author is _Author.FOUNDATION:
                part = _patch(member)
            elif name.startswith(("__", "_abc_")):  # Python's own records, but for the methods.
                part = _function(member)
            elif author is _Author.LIBRARY:
                part = _setting_or_function(member)
            else:
                part = member
            if part is not None:
                parts += name, part
        return parts

    def _read(self, namespace: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
        names, is_users = [*names], _author(namespace) is _Author.USER
        self._tripwire.on_keys(namespace, names, namespace if is_users else None, is_users)
        return [namespace[name] for name in names if name in namespace]

    def _members(self, modules: list[ModuleType], names: Mapping[str, None]) -> Iterator[Any]:
        """What dotted names, such as `settings.scale` or `torch.nn.functional.relu`, may reach."""
        for module in modules:
            namespace = vars(module)
            author = _author(namespace)
            for member in self._read(namespace, [name for name in names if name in namespace]):
                if _is_module(member):
                    modules += [] if member in modules else [member]
                elif author is _Author.USER:
                    yield member
                elif author is _Author.LIBRARY:
                    yield _setting_or_function(member)
                elif patch := _patch(member):
                    yield patch


def wrapper_parts(value: Any) -> list[Any] | None:
    """For the kinds of method that cannot say what they hold, as other objects do."""
    is_opaque = isinstance(value, staticmethod | classmethod | property)
    return [type(value), _unwrapped(value)] if is_opaque else None


def _author(namespace: Mapping[str, Any]) -> _Author:
    package, file = _package(namespace), str(namespace.get("__file__") or _STANDARD_LIBRARY)
    if package in _FOUNDATIONS:
        return _Author.FOUNDATION
    if "site-packages" in file or "dist-packages" in file:
        return _Author.LIBRARY
    is_standard = package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY)
    return _Author.FOUNDATION if is_standard else _Author.USER


def _package(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _origin(namespace: Mapping[str, Any]) -> str:
    version = getattr(sys.modules.get(_package(namespace)), "__dict__", {}).get("__version__")
    return f"{namespace.get('__name__')} {version}"


def _held_by(function: FunctionType) -> list[Any]:
    """Its defaults and its closure, in which a variable may have no value yet."""
    cells = (None if cell == _EMPTY else cell.cell_contents for cell in function.__closure__ or ())
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *cells]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(code: CodeType) -> tuple[Any, ...]:
    """With the lines, which errors name. Without the folder, which a notebook changes each time."""
    constants = tuple(None if isinstance(c, CodeType) else c for c in code.co_consts)
    arguments = code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_flags
    place = os.path.basename(code.co_filename), code.co_firstlineno
    tables = code.co_code + code.co_exceptiontable + code.co_linetable
    return tables, constants, repr((code.co_names, arguments, place))


@lru_cache(maxsize=1024)
def _globals_read(code: CodeType) -> list[str]:
    steps = (step for inner in _nested(code) for step in dis.get_instructions(inner))
    return [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]


def _unwrapped(value: Any) -> Any:
    if isinstance(value, _WRAPPERS):
        return next(getattr(value, name) for name in _WRAPPED if hasattr(value, name))
    return value


def _function(value: Any) -> FunctionType | None:
    # `isinstance` would read `__class__`, which a library's stand-ins may answer with a warning.
    function = _unwrapped(value) if type(value) in _WRAPPERS else value
    return function if type(function) is FunctionType else None


def _is_module(value: Any) -> bool:
    return issubclass(type(value), ModuleType)


def _is_users(module: Any) -> bool:
    return (
        _is_module(module) and "__file__" in vars(module) and _author(vars(module)) is _Author.USER
    )


def _setting_or_function(value: Any) -> Any:
    """A setting is a plain value, or a small container or record of those."""
    kind = type(value)
    is_record = kind is SimpleNamespace or "__dataclass_fields__" in vars(kind)
    members: Any = getattr(value, "__dict__", ...) if is_record else value
    if type(members) in (dict, list, tuple) and len(members) <= _MOST_SETTINGS:
        values = members.values() if isinstance(members, dict) else members
        return value if all(type(x) in _SETTINGS for x in values) else None
    return value if kind in _SETTINGS else _function(value)


def _patch(value: Any, depth: int = 4) -> FunctionType | None:
    """The function if it comes from outside the foundations, or such a one that it decorates."""
    function = _function(value)
    if function is None or _author(function.__globals__) is not _Author.FOUNDATION:
        return function
    return _patch(vars(function).get("__wrapped__"), depth - 1) if depth else None
