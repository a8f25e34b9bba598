"""Which module and which line of the user's source a traced node came from."""

import os
import re
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

import torch
from torch.fx import Node

from itc_mlir.dialects.origin import Origin
from itc_mlir.importers.torch.copying import users_path

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_INTERNAL = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[2]}{os.sep}",
    "<eval_with_key>",
    "<frozen ",
)


def origin_of(node: Node) -> Origin:
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    path = modules[-1][0] if modules else ""
    file, line = users_line(node.meta.get("stack_trace") or "")
    return Origin(users_path(path), _within_package(file), line)


@lru_cache(maxsize=1024)
def _within_package(file: str) -> str:
    """Without the folders above it, so that a saved model does not depend on where it was built."""
    path = Path(file)
    packages = takewhile(lambda folder: os.path.exists(folder / "__init__.py"), path.parents)
    return "/".join([*reversed([folder.name for folder in packages if folder.name]), path.name])


@lru_cache(maxsize=1024)
def users_line(stack_trace: str) -> tuple[str, int]:
    for file, line in reversed(_FRAME.findall(stack_trace)):
        if not file.startswith(_INTERNAL):
            return file, int(line)
    return "", 0
