"""A module shows its text in a notebook."""

import html
import io

from xdsl.dialects.builtin import ModuleOp

from itc_mlir.ir.storage.writing import Detail, print_module

_MOST_ELEMENTS = 16


def _as_html(module: ModuleOp) -> str:
    print_module(module, text := io.StringIO(), detail=Detail(most_elements=_MOST_ELEMENTS))
    return f'<pre style="max-height: 40em; overflow: auto">{html.escape(text.getvalue())}</pre>'


# A module is xDSL's own class, so that all of xDSL works on it.
ModuleOp._repr_html_ = _as_html  # pyright: ignore[reportAttributeAccessIssue]
