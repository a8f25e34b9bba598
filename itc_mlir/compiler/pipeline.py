"""The registry of passes, and running them by name."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from pkgutil import resolve_name

from xdsl.dialects.builtin import DYNAMIC_INDEX, ModuleOp, TensorType
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec, parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from itc_mlir.compiler.pass_names import PASSES
from itc_mlir.dialects.calls import inline_calls
from itc_mlir.dialects.itc import ItcOp
from itc_mlir.dialects.module import choose_entry, is_at_loop_stage, main_function
from itc_mlir.dialects.types import shape_of
from itc_mlir.ir.storage import verify
from itc_mlir.support import extensions
from itc_mlir.support.errors import InputError
from itc_mlir.transforms.running import run_pass

_AROUND_OWN_OPS = {
    *("func.func", "func.return", "itc.yield", "itc.bind_size", "cf.assert"),
    *("scf.if", "scf.while", "scf.condition", "scf.yield"),
}

Passes = str | ModulePass | Iterable[str | ModulePass]

_TOKEN = re.compile(
    r"""
      \{ (?: "(?:\\.|[^"\\])*" | [^"}] )* \}          # a pass's options
    | (?: builtin\.module | func\.func | any ) \s* \(  # an anchor
    | (?<=\w) \s+ (?=\w)                               # a missing comma, for the parser to report
    | \S
    """,
    re.VERBOSE,
)
_QUOTED_OR_PATH = re.compile(
    r""" "(?:\\.|[^"\\])*" | (?<==) (?![-+\d.eE]+[\s,}]) ([^\s",{}]*[./][^\s",{}]*) """, re.VERBOSE
)


def run_pipeline(module: ModuleOp, passes: Passes) -> None:
    """Run passes on `module` in place, and verify it before and after each.

    `passes` is a pipeline as mlir-opt spells it, such as `"cse,fuse-conv-relu"`, or a list of
    such strings and of xDSL `ModulePass` objects, your own included.
    """
    resolved = resolve_passes(passes)
    verify(module)
    for step in resolved:
        run_pass(module, step, verified=True)


def needs_legalizing(module: ModuleOp) -> bool:
    """Whether it holds anything that ITC's importers would not have written."""
    if is_at_loop_stage(module):
        return False
    main = main_function(module)
    is_plain = len(main.body.blocks) == 1 and all(
        isinstance(type_, TensorType) and DYNAMIC_INDEX not in shape_of(type_)
        for type_ in (*main.function_type.inputs, *main.function_type.outputs)
    )
    return not is_plain or main.sym_name.data != "main" or not all(map(_is_own, main.walk()))


def _is_own(op: Operation) -> bool:
    is_condition = op.name == "tensor.extract" and len(op.operands) == 1
    return isinstance(op, ItcOp) or is_condition or op.name in _AROUND_OWN_OPS


def legalize_if_needed(module: ModuleOp, raising: bool = False) -> None:
    """Whatever runs a module calls this first, and so takes other tools' linalg too."""
    if needs_legalizing(module):
        inline_calls(module)
        choose_entry(module)
        run_pass(module, pass_class("raise-linalg" if raising else "legalize-linalg")(), True)


def raise_if_needed(module: ModuleOp) -> None:
    """For whatever reads a module for its `itc` ops."""
    legalize_if_needed(module, raising=True)


def resolve_passes(passes: Passes) -> list[ModulePass]:
    resolved = list[ModulePass]()
    for item in [passes] if isinstance(passes, str) or not isinstance(passes, Iterable) else passes:
        if isinstance(item, ModulePass):
            resolved.append(item)
        elif isinstance(item, str):
            resolved += map(_instantiate, _parse(item))
        else:
            raise InputError(f"expected a pass's name or an instance of ModulePass, not {item!r}")
    return resolved


def pass_names() -> list[str]:
    extensions.load_installed()
    return [*PASSES, *extensions.PASSES]


def pass_class(name: str) -> type[ModulePass]:
    if name not in pass_names():
        nearest = get_close_matches(name, pass_names(), n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else "`itc-opt --help` lists the passes"
        raise InputError(f"unknown pass {name!r}; {hint}")
    return extensions.PASSES.get(name) or resolve_name(f"itc_mlir.{PASSES[name]}")


def _parse(pipeline: str) -> list[ArgSpec]:
    """Every pass runs on the whole module, so anchors such as `builtin.module(...)` only group."""
    flat, depth = "", 0
    for token in _TOKEN.findall(pipeline):
        depth += token.endswith("(") - (token == ")")
        if depth < 0:
            break
        flat += "" if token.endswith(("(", ")")) else _QUOTED_OR_PATH.sub(_quoted, token)
    if depth:
        raise InputError(f"the parentheses do not balance in the pipeline {pipeline!r}")
    try:
        return list(parse_pipeline(flat))
    except ArgSpecParseError as error:
        raise InputError(str(error).strip()) from None


def _quoted(match: re.Match[str]) -> str:
    """MLIR takes a bare path as an option's value, but xDSL wants quotes around it."""
    return f'"{match[1]}"' if match[1] else match[0]


def _instantiate(spec: ArgSpec) -> ModulePass:
    try:
        return pass_class(spec.name).from_spec(spec)
    except ValueError as error:
        raise InputError(f"bad options for pass {spec.name}: {error}") from None
