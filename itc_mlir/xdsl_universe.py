"""What `xdsl-opt` and `xdsl-gui` load through the entry point `xdsl.universe`.

Each of them imports this as it starts, so everything else is imported on first use.
"""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Dialect
from xdsl.parser import Parser
from xdsl.universe import XDSL_UNIVERSE, Universe

from itc_mlir.compiler.pass_names import PASSES


def _completed(load: Callable[[], Dialect]) -> Dialect:
    """One of xDSL's dialects, with the upstream ops that it lacks and that ITC's files may hold."""
    from itc_mlir.dialects.structured import linalg_dialect
    from itc_mlir.dialects.upstream import MISSING_OPS

    own, linalg = load(), linalg_dialect()
    ops = [op for op in (*linalg.operations, *MISSING_OPS) if op.dialect_name() == own.name]
    attributes = linalg.attributes if own.name == linalg.name else own.attributes
    whole = {op.name: op for op in (*ops, *own.operations)}
    return Dialect(own.name, [*whole.values()], [*attributes], own._interfaces)


def _renamed(name: str, home: str) -> type:
    kind = resolve_name(f"itc_mlir.{home}")
    return (
        kind
        if kind.name == name
        else type(kind.__name__, (kind,), {"name": name, "__doc__": kind.__doc__})
    )


def _parse_module(parser: Parser, allow_implicit_module: bool = True) -> ModuleOp:
    """A saved module defines its location aliases last, as MLIR does, and xDSL refuses that."""
    source = parser.lexer.input
    if type(parser) is not Parser or "itc.version" not in str(source.content):
        return _xdsl_parse_module(parser, allow_implicit_module)
    from itc_mlir.ir.storage.resources import split_resources
    from itc_mlir.ir.storage.workarounds import ExactParser

    text, _ = split_resources(str(source.content), source.name)
    return ExactParser(parser.ctx, text, source.name).parse_module(allow_implicit_module)


_xdsl_parse_module, Parser.parse_module = Parser.parse_module, _parse_module  # pyright: ignore[reportAttributeAccessIssue]

# A second dialect of the same name would stop xDSL's tools from starting.
for _name in ("arith", "linalg", "ml_program", "tensor"):
    XDSL_UNIVERSE.all_dialects[_name] = partial(_completed, XDSL_UNIVERSE.all_dialects[_name])

_names = {
    f"itc-{name}" if name in XDSL_UNIVERSE.all_passes else name: home
    for name, home in PASSES.items()
}
UNIVERSE = Universe(
    all_dialects={
        "itc": partial(resolve_name, "itc_mlir.dialects.itc:ITC"),
        "kernel": partial(resolve_name, "itc_mlir.dialects.kernel:KERNEL"),
    },
    all_passes={name: partial(_renamed, name, home) for name, home in _names.items()},
)
