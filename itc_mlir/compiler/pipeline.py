"""The registry of passes, and running them by name."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from pkgutil import resolve_name

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec, parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException

from itc_mlir.dialects.module import is_foreign
from itc_mlir.ir.storage import new_context, verify
from itc_mlir.support import extensions
from itc_mlir.support.errors import FormatError, InputError

PASSES = {
    "default-pipeline": "transforms.default_pipeline:DefaultPipeline",
    "simplify": "transforms.simplify:Simplify",
    "fuse-and-lay-out": "transforms.default_pipeline:FuseAndLayOut",
    "raise-linalg": "importers.linalg:RaiseLinalg",
    "inline": "transforms.inlining:Inline",
    "canonicalize": "transforms.canonicalize:Canonicalize",
    "fold-constants": "transforms.constant_folding:FoldConstants",
    "cse": "transforms.cse:Cse",
    "fold-batch-norm": "transforms.batch_norm:FoldBatchNorm",
    "recognize-patterns": "transforms.recognize:RecognizePatterns",
    "merge-projections": "transforms.projections:MergeProjections",
    "calibrate": "compiler.calibration.passes:Calibrate",
    "equalize": "compiler.calibration.passes:Equalize",
    "quantize": "compiler.calibration.passes:Quantize",
    "lower-quantization": "transforms.quantization.integers:LowerQuantization",
    "propagate-nan": "transforms.quantization.non_finite:PropagateNan",
    "convert-to-integers": "transforms.quantization.integers:ConvertToIntegers",
    "fold-requantization": "transforms.quantization.folding:FoldRequantization",
    "rms-norm-to-l2": "transforms.npu.l2_norm:RmsNormToL2",
    "fold-attention-scale": "transforms.npu.attention_scale:FoldAttentionScale",
    "split-per-channel-linear": "transforms.npu.per_tensor:SplitPerChannelLinear",
    "remove-quantization": "transforms.npu.removal:RemoveQuantization",
    "fuse-conv-bn-relu": "transforms.fusion:FuseConvBnRelu",
    "fuse-conv-relu": "transforms.fusion:FuseConvRelu",
    "fuse-linear-relu": "transforms.fusion:FuseLinearRelu",
    "fuse-epilogues": "transforms.fusion:FuseEpilogues",
    "assign-layouts": "transforms.layouts:AssignLayouts",
    "convert-itc-to-linalg": "lowering.linalg:ConvertItcToLinalg",
    "convert-to-kernels": "lowering.kernels:ConvertToKernels",
}
"""Where in `itc_mlir` each pass lives. A pass is imported only when it is asked for."""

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
        run_pass(module, step)


def run_pass(module: ModuleOp, step: ModulePass) -> None:
    """Run one pass on a valid module, and verify the result."""
    name = getattr(step, "name", type(step).__name__)
    try:
        step.apply(new_context(), module)
    except DiagnosticException as error:
        raise FormatError(f"pass {name} failed: {error}") from error
    try:
        verify(module)
    except FormatError as error:
        raise FormatError(f"the module is invalid after pass {name}: {error}") from error


def raise_if_needed(module: ModuleOp) -> None:
    """Whatever reads a module for its `itc` ops calls this first, and so takes linalg too."""
    if any(is_foreign(op) or op.name == "func.call" for op in module.walk()):
        run_pass(module, pass_class("raise-linalg")())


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
