"""A module together with the pass that failed on it, in the form that mlir-opt uses."""

import io
import re

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.parser import Parser
from xdsl.passes import ModulePass

from itc_mlir.ir.storage import new_context
from itc_mlir.ir.storage.writing import write_stream
from itc_mlir.support.errors import FormatError
from itc_mlir.support.files import replacing

_SECTION = "\n{-#\n  external_resources: {\n"
_PIPELINE = re.compile(r'mlir_reproducer: *\{[^"]*?pipeline: *("(?:\\.|[^"\\\n])*")')


def write_reproducer(module: ModuleOp, step: ModulePass, path: str) -> None:
    """One file, with the weights inside."""
    write_stream(module, stream := io.StringIO())
    pipeline = StringAttr(f"builtin.module({step.spec()})")
    entry = f"    mlir_reproducer: {{\n      pipeline: {pipeline}\n    }}"
    text, _, weights = stream.getvalue().partition(_SECTION)
    rest = f",\n{weights}" if weights else "\n  }\n#-}\n"
    with replacing(path) as temporary:
        temporary.write_text(text + _SECTION + entry + rest, encoding="utf-8")


def pipeline_in(text: str, name: str) -> str:
    if (found := _PIPELINE.search(text, max(0, text.rfind("\n{-#")))) is None:
        raise FormatError(f"{name} is no reproducer: it has no mlir_reproducer with a pipeline")
    return Parser(new_context(), found[1]).parse_str_literal()
