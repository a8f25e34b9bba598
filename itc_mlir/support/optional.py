"""The packages that only some features need."""

from importlib.util import find_spec

from itc_mlir.support.errors import UnsupportedError


def require_package(name: str) -> None:
    if find_spec(name) is None:
        raise UnsupportedError(f"this needs the {name} package\nhint: pip install {name}")
