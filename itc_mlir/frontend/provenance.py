"""Which module and which line of the user's source a traced node came from."""

import os
import re
from functools import lru_cache
from pathlib import Path

import torch
from torch.fx import Node

from itc_mlir.dialects.origin import Origin

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_INTERNAL = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parent.parent}{os.sep}",
    "<eval_with_key>",
    "<frozen ",
)


def origin_of(node: Node) -> Origin:
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    path = modules[-1][0] if modules else ""
    return Origin(path, *users_line(node.meta.get("stack_trace") or ""))


@lru_cache(maxsize=1024)
def users_line(stack_trace: str) -> tuple[str, int]:
    for file, line in reversed(_FRAME.findall(stack_trace)):
        if not file.startswith(_INTERNAL):
            return file, int(line)
    return "", 0
