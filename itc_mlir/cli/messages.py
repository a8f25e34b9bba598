"""How the commands show warnings and errors."""

import traceback
import warnings

from itc_mlir.support.errors import ItcError, PassError

_EXTRAS = dict.fromkeys(["fastapi", "uvicorn", "llguidance", "prometheus_client"], "serve")


def shorten_warnings() -> None:
    """Python's own format points at a line of ITC, which tells a command's user nothing."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"


def described(error: ItcError) -> str:
    """Whoever writes a pass needs its traceback."""
    return f"{error}\n{error.trace}".rstrip() if isinstance(error, PassError) else str(error)


def unexpected(error: Exception) -> str:
    """In the place of a traceback, for a fault in ITC or in a plugin."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"unexpected {type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"


def not_installed(error: ModuleNotFoundError) -> str:
    name = (error.name or "").removeprefix("itc_mlir.").partition(".")[0]
    what = "itc-mlir, which is the whole compiler"
    if name in _EXTRAS:
        what = f"ITC's extra {_EXTRAS[name]!r}"
    elif not (error.name or "").startswith(("itc_mlir", "torch", "xdsl")):
        what = "it"
    return f"this needs {error.name}, which is not installed\nhint: install {what}"
