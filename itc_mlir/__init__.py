"""ITC, an inference compiler: PyTorch to MLIR to native CPU code.

The public functions load on first use, so that importing this package needs neither torch nor xDSL.
"""

from importlib import import_module
from typing import Any

from itc_mlir.errors import ItcError

_HOME_OF: dict[str, str] = {}

__all__ = ["ItcError"]


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOME_OF[name]), name)
