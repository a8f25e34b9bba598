"""A module together with the pass that failed on it, in the form that mlir-opt uses."""

import io
import re

from xdsl.dialects.builtin import ModuleOp, StringAttr

from itc_mlir.ir.storage import new_context
from itc_mlir.ir.storage.workarounds import ExactParser
from itc_mlir.ir.storage.writing import write_stream
from itc_mlir.support.errors import FormatError
from itc_mlir.support.files import replacing

_SECTION = "\n{-#\n  external_resources: {\n"
_PIPELINE = re.compile(r'mlir_reproducer: *\{[^"]*?pipeline: *("(?:\\.|[^"\\\n])*")')


def write_reproducer(module: ModuleOp, pipeline: str, path: str) -> str:
    """One file, with the weights inside. It gives what to tell the user."""
    write_stream(module, stream := io.StringIO())
    entry = f"    mlir_reproducer: {{\n      pipeline: {StringAttr(pipeline)}\n    }}"
    text, _, weights = stream.getvalue().partition(_SECTION)
    rest = f",\n{weights}" if weights else "\n  }\n#-}\n"
    try:
        with replacing(path) as temporary:
            temporary.write_text(text + _SECTION + entry + rest, encoding="utf-8")
    except FormatError as error:  # The pass's own error matters more.
        return str(error)
    return f"wrote {path}; run it with --run-reproducer"


def pipeline_in(text: str, name: str) -> str:
    if (found := _PIPELINE.search(text, max(0, text.rfind("\n{-#")))) is None:
        raise FormatError(f"{name} is no reproducer: it has no mlir_reproducer with a pipeline")
    return ExactParser(new_context(), found[1]).parse_str_literal()
