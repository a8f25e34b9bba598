"""What a function, a class or a module depends on, as it is in memory.

A user's code is followed into every value that it names. An installed library's is followed only
into other code, since its other globals are caches, sessions and the like. Python, NumPy, PyTorch
and ITC are known by their versions, and only what was patched into them is followed.
"""

import dis
import os
import sys
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import cached_property, partial, partialmethod
from types import CodeType, FunctionType, ModuleType
from typing import Any

_FOUNDATIONS = ("torch", "numpy", "itc_mlir")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_WRAPPERS = (staticmethod, classmethod, property, cached_property, partial, partialmethod)
_WRAPPED = ("__func__", "func", "fget")
_SETTINGS = (bool, int, float, str, type(None))


class _Author(Enum):
    FOUNDATION = auto()
    LIBRARY = auto()
    USER = auto()


def function_parts(function: FunctionType) -> list[Any]:
    code, namespace = function.__code__, function.__globals__
    author, parts = _author(namespace), [_origin(namespace), code.co_qualname]
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    held += _closure(function)
    if author is _Author.FOUNDATION:
        return parts + [patch for value in held if (patch := _patch(value))]
    names = dict.fromkeys(name for inner in _nested(code) for name in inner.co_names)
    if author is _Author.USER:
        named = [namespace[name] for name in _globals_read(code) if name in namespace]
        followed = [*held, *named, vars(function)]
    else:
        named = [namespace[name] for name in names if name in namespace]
        followed = [*map(_setting_or_function, held), *filter(None, map(_function, named))]
    modules = [value for value in (*held, *named) if isinstance(value, ModuleType)]
    return [*parts, *map(_instructions, _nested(code)), *followed, *_members(modules, names)]


def class_parts(class_: type) -> list[Any]:
    namespace = getattr(sys.modules.get(class_.__module__), "__dict__", {})
    author, parts = _author(namespace), [_origin(namespace), class_.__qualname__, class_.__bases__]
    for name, member in vars(class_).items():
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


def module_parts(module: ModuleType) -> list[Any]:
    """Its members count for the functions that name them."""
    return [_origin(vars(module))]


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


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            yield None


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


def _globals_read(code: CodeType) -> list[str]:
    steps = (step for inner in _nested(code) for step in dis.get_instructions(inner))
    return [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]


def _members(modules: list[ModuleType], names: Mapping[str, None]) -> Iterator[Any]:
    """What dotted names, such as `settings.scale` or `torch.nn.functional.relu`, may lead to."""
    for module in modules:
        namespace = vars(module)
        author = _author(namespace)
        for member in [namespace[name] for name in names if name in namespace]:
            if isinstance(member, ModuleType):
                modules += [] if member in modules else [member]
            elif author is _Author.USER:
                yield member
            elif function := (_function if author is _Author.LIBRARY else _patch)(member):
                yield function


def _unwrapped(value: Any) -> Any:
    if isinstance(value, _WRAPPERS):
        return next(getattr(value, name) for name in _WRAPPED if hasattr(value, name))
    return value


def _function(value: Any) -> FunctionType | None:
    # `isinstance` would read `__class__`, which a library's stand-ins may answer with a warning.
    function = _unwrapped(value) if type(value) in _WRAPPERS else value
    return function if type(function) is FunctionType else None


def _setting_or_function(value: Any) -> Any:
    return value if type(value) in _SETTINGS else _function(value)


def _patch(value: Any) -> FunctionType | None:
    """The function, if it comes from outside the foundations."""
    function = _function(value)
    is_foreign = function and _author(function.__globals__) is not _Author.FOUNDATION
    return function if is_foreign else None
