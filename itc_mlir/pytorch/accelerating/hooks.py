"""Tells a hook that only computes, and so can be traced, from one that must see every call."""

import dis
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

_TRACEABLE_LIBRARIES = "torch.nn.utils.", "transformers.utils.output_capturing"
"""Their hooks compute a weight, or gather results for the model's own `forward`."""
_PURE_BUILTINS = frozenset(
    ["abs", "float", "int", "isinstance", "len", "list", "max", "min", "tuple"]
)
_EFFECTS = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_S", "DELETE_", "IMPORT_", "RAISE_")


def must_see_every_call(hook: Any) -> bool:
    """A hook is traced only if it stores nothing, and can reach only tensors, numbers and torch."""
    if str(getattr(hook, "__module__", "")).startswith(_TRACEABLE_LIBRARIES):
        return False
    if type(hook) is not FunctionType or (names := _globals_if_pure(hook.__code__)) is None:
        return True
    named = [hook.__globals__[name] for name in names if name in hook.__globals__]
    held = [*(hook.__defaults__ or ()), *(hook.__kwdefaults__ or {}).values()]
    try:
        held += [cell.cell_contents for cell in hook.__closure__ or ()]
    except ValueError:  # A variable has no value yet.
        return True
    return not (
        names - hook.__globals__.keys() <= _PURE_BUILTINS and all(map(_is_inert, named + held))
    )


@lru_cache(maxsize=256)
def _globals_if_pure(code: CodeType) -> frozenset[str] | None:
    steps = [*dis.get_instructions(code)]
    is_nested = any(isinstance(constant, CodeType) for constant in code.co_consts)
    if is_nested or any(step.opname.startswith(_EFFECTS) for step in steps):
        return None
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def _is_inert(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in ("torch", "math")
    return isinstance(value, Tensor | int | float | str | None)
